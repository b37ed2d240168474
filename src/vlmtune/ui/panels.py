"""The small panels that every tab may show."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import Popen, TimeoutExpired
from time import monotonic
from typing import Any

from vlmtune.findings import Finding
from vlmtune.report.finding_groups import grouped
from vlmtune.report.markup import fragment
from vlmtune.ui.processes import tail


def note(title: str, text: str = "", log: str = "", tone: str = "") -> str:
    return fragment("note.html", title=title, text=text, log=log, tone=tone)


def problems(findings: Sequence[Finding]) -> str:
    return fragment("findings.html", groups=grouped(findings))


def while_running(process: Popen[Any], title: str, log: Path) -> Iterator[str]:
    started = monotonic()
    while True:
        yield note(title, f"{monotonic() - started:.0f} s so far", tail(log), "live")
        try:
            process.wait(3)
        except TimeoutExpired:
            continue
        return
