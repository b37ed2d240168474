"""Findings for a terminal, grouped by kind."""

from collections.abc import Sequence
from itertools import groupby

from rich.text import Text

from vlmtune.findings import Finding, by_kind, printable

SHOWN_OF_A_KIND = 20
RANGES_SHOWN = 200


def findings_text(findings: Sequence[Finding]) -> Text:
    text = Text()
    for (severity, code), alike in by_kind(findings).items():
        count = f" ({len(alike)} times)" if len(alike) > 1 else ""
        text.append(f"{severity}: {code}{count}\n", "bold red" if severity == "error" else "bold yellow")
        for fix, same_fix in groupby(alike[:SHOWN_OF_A_KIND], key=lambda finding: finding.fix):
            for finding in same_fix:
                text.append(printable(f"  {finding.place}: " if finding.place else "  "), "bold")
                text.append(printable(finding.message).replace("\n", "\n    ") + "\n")
            text.append(printable(f"  Fix: {fix}\n"), "green")
        for file, rest in groupby(alike[SHOWN_OF_A_KIND:], key=lambda finding: finding.file):
            text.append(printable(f"  Also in {file}, rows {_ranges([each.row or 0 for each in rest])}\n"))
    text.rstrip()
    return text


def _ranges(rows: list[int]) -> str:
    runs = [
        [row for _, row in run] for _, run in groupby(enumerate(sorted(set(rows))), lambda at: at[1] - at[0])
    ]
    shown = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:RANGES_SHOWN])
    return shown + (" and more; `check --json FILE` lists all" if len(runs) > RANGES_SHOWN else "")
