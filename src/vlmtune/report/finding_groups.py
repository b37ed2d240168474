"""Findings by kind, errors first."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vlmtune.findings import Finding, by_kind

SHOWN_OF_A_KIND = 8


@dataclass(frozen=True)
class FindingGroup:
    severity: str
    code: str
    count: int
    # Each with its place, message and fix. A fix that the next one repeats is left out.
    shown: list[tuple[str, str, str]]


def grouped(findings: Sequence[Finding]) -> list[FindingGroup]:
    return [
        FindingGroup(*kind, len(alike), _lines(alike[:SHOWN_OF_A_KIND]))
        for kind, alike in by_kind(findings).items()
    ]


def _lines(findings: list[Finding]) -> list[tuple[str, str, str]]:
    next_fixes = [finding.fix for finding in findings[1:]] + [""]
    return [
        (short_place(each.file, each.row), each.message, "" if each.fix == next_fix else each.fix)
        for each, next_fix in zip(findings, next_fixes, strict=True)
    ]


def short_place(file: object, row: object) -> str:
    return ", ".join(str(part) for part in (file and Path(str(file)).name, row and f"row {row}") if part)
