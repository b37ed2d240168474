"""Decides which of a row's keys holds what. Rows with the same keys share one decision."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vlmtune.data.names import SYNONYMS, plain_name
from vlmtune.data.problems import RowError, brief
from vlmtune.findings import Finding, InputError

_NUMBERED_IMAGE = re.compile(r"(?:image|img)(?:path)?(\d{1,3})")
_SETTABLE = [name for name in SYNONYMS if name != "file"]


@dataclass(frozen=True, slots=True)
class Columns:
    """`keys` has the row's keys for each of our names, best first."""

    keys: dict[str, list[Any]]
    numbered_images: list[Any]
    unknown: list[Any]

    def get(self, row: dict[Any, Any], name: str) -> Any:
        keys = self.keys.get(name)
        return row[keys[0]] if keys else None


def chosen_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """The `columns` setting, keyed by our own names."""
    chosen = {}
    for name, column in columns.items():
        plain = plain_name(name)
        ours = plain if plain in _SETTABLE else next((n for n in _SETTABLE if plain in SYNONYMS[n]), None)
        if ours is None:
            message = f"The setting columns has the name {brief(name)}, which means nothing here."
            fix = f"Write our name first and yours second. Ours are: {', '.join(_SETTABLE)}."
            raise InputError(Finding("unknown-column", message, fix))
        chosen[ours] = column
    return chosen


def find_columns(keys: Sequence[Any], chosen: Mapping[str, str]) -> Columns:
    spellings: dict[str, list[Any]] = {}
    for key in keys:
        spellings.setdefault(plain_name(key), []).append(key)
    found = {}
    for name, column in chosen.items():
        found[name] = [column] if column in keys else spellings.get(plain_name(column), [])
        # Text-only rows may lack a medium, and any row its system prompt.
        if not found[name] and name in ("question", "answer", "messages", "text"):
            raise no_such_column(column, keys)
    for column in chosen.values():
        spellings.pop(plain_name(column), None)
    for name, synonyms in SYNONYMS.items():
        if name not in chosen:
            found[name] = [key for synonym in synonyms for key in spellings.get(synonym, ())]
    if "messages" not in chosen and ("question" in chosen or "answer" in chosen):
        del found["messages"]
    numbered = sorted(
        (int(match[1]), plain) for plain in spellings if (match := _NUMBERED_IMAGE.fullmatch(plain))
    )
    numbered_images = [] if "image" in chosen else [spellings[plain][0] for _, plain in numbered]
    if found["image"] or found["video"] or numbered_images:
        del found["file"]
    used = {key for group in (*found.values(), numbered_images) for key in group}
    unknown = [key for key in keys if key not in used]
    return Columns({name: group for name, group in found.items() if group}, numbered_images, unknown)


def no_such_column(column: str, keys: Sequence[Any]) -> RowError:
    nearest = difflib.get_close_matches(column, list(map(str, keys)), n=1)
    fix = f"Did you mean {nearest[0]!r}?" if nearest else "Correct the setting columns."
    return RowError("unknown-column", f"There is no column {column!r} among {brief(list(keys))}.", fix)
