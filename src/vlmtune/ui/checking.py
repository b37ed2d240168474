"""The Check tab: `vlmtune check`, and then its report."""

from collections.abc import Generator
from pathlib import Path
from tempfile import TemporaryDirectory

from vlmtune.report.markup import body_of
from vlmtune.ui.form import Values, flags
from vlmtune.ui.panels import note, while_running
from vlmtune.ui.processes import brief_command, tail

WELCOME = note(
    "Nothing is checked yet",
    "Check opens every picture, encodes every row with the model's own processor, and tries one real step.",
)


def check(given: Values) -> Generator[str, None, None]:
    with TemporaryDirectory() as scratch:
        report, log = Path(scratch, "check.html"), Path(scratch, "log")
        with brief_command(["check", "--report", str(report), *flags(given)], log, log) as process:
            yield from while_running(process, "Checking", log)
        if report.exists():
            yield body_of(report.read_text(encoding="utf-8"))
        else:
            yield note(
                "The check could not finish", f"Its exit code is {process.returncode}.", tail(log), "bad"
            )
