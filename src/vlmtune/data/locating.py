"""From what the user typed as a data path to the files that it means."""

import difflib
import glob
import json
import re
from contextlib import suppress
from pathlib import Path

from vlmtune.findings import Finding, InputError

_DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt")
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|readme|licen[cs]e)\..*|cache-.*\.arrow", re.IGNORECASE
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.+-]+)?", re.ASCII)
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def is_hub_name(path: str) -> bool:
    """A mistyped file or folder must not turn into a request to the Hub."""
    if not _HUB_NAME.fullmatch(path) or len(path) > 250:
        return False
    return not _is_data_name(path) and not Path(path).parent.exists()


def data_files(path: str, split: str | None) -> list[str]:
    """A file, the matches of a pattern, or the data files of a folder."""
    place = Path(path).expanduser() if path.startswith("~/") else Path(path)
    if path and place.is_dir():
        return _folder_files(place, split)
    if path and place.exists():
        return [str(place) if path.startswith("~/") else path]
    if matches := sorted(match for match in glob.glob(str(place)) if Path(match).is_file()):  # noqa: PTH207
        return matches
    fix = "Correct the path. A relative one starts at the current folder."
    with suppress(OSError):
        names = {entry.name.casefold(): entry for entry in place.parent.iterdir()}
        for name in difflib.get_close_matches(place.name.casefold(), names, n=1, cutoff=0.75):
            fix = f"Did you mean {names[name]}?"
    raise InputError(Finding("data-missing", "There is no such file or folder.", fix, file=path))


def _is_data_name(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(_DATA_SUFFIXES)


def _folder_files(folder: Path, split: str | None) -> list[str]:
    if saved := _saved_dataset_files(folder):
        return saved
    if (folder / "dataset_dict.json").is_file():
        splits = {state.parent.name: state.parent for state in folder.glob("*/state.json")}
        chosen = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if chosen not in splits:
            raise _no_such_split(folder, chosen, sorted(splits))
        return _folder_files(splits[chosen], None)
    files = _candidate_files(folder)
    if not files:
        fix = "Name a data file, or add a metadata.csv with the columns file_name and text."
        raise InputError(Finding("data-missing", "The folder has no data file.", fix, file=str(folder)))
    words = {file: set(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower())) for file in files}
    splits_found = [name for name, same in _SPLIT_NAMES.items() if any(words[f] & set(same) for f in files)]
    if split is None and len(splits_found) < 2 and "train" not in splits_found:
        return list(map(str, files))
    chosen = split or "train"
    spellings = {chosen.lower(), *_SPLIT_NAMES.get(chosen, ())}
    if matching := [str(file) for file in files if words[file] & spellings]:
        return matching
    if chosen == "train" and not splits_found:
        return list(map(str, files))
    raise _no_such_split(folder, chosen, splits_found)


def _candidate_files(folder: Path) -> list[Path]:
    """An image folder's metadata, else the data files nearest the top, else text files."""
    if metadata := sorted(
        file for pattern in ("metadata.*", "*/metadata.*") for file in folder.glob(pattern)
    ):
        return [file for file in metadata if _is_data_name(file.name)]
    texts: list[Path] = []
    for pattern in ("*", "*/*", "*/*/*"):
        files = [
            file
            for file in sorted(folder.glob(pattern))
            if _is_data_name(file.name)
            and not _NOT_DATA.fullmatch(file.name)
            and not any(part.startswith(".") for part in file.relative_to(folder).parts)
            and file.is_file()
        ]
        if tables := [file for file in files if ".txt" not in file.suffixes]:
            return tables
        texts = texts or files
    return texts


def _saved_dataset_files(folder: Path) -> list[str]:
    """The Arrow files of `Dataset.save_to_disk`, which pyarrow reads without the datasets library."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [str(folder / entry["filename"]) for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []


def _no_such_split(folder: Path, split: str, splits: list[str]) -> InputError:
    message = f"The folder has no split {split!r}. It has: {', '.join(splits) or 'no named splits'}."
    return InputError(Finding("which-split", message, "Set dataset_split, or name a file.", file=str(folder)))
