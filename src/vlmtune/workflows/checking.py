"""`check`: the inspection alone."""

from rich.console import Console

from vlmtune.checks.inspection import Inspection
from vlmtune.checks.overview import overview
from vlmtune.finding_text import findings_text
from vlmtune.results import CheckResult, bad_rows
from vlmtune.settings.schema import Settings
from vlmtune.workflows.quiet import quiet_libraries


def show_inspection(inspection: Inspection, output: Console, with_findings: bool = True) -> None:
    findings = findings_text(inspection.result.findings if with_findings else [])
    for text in (overview(inspection, output.color_system is not None), findings):
        if text:
            output.print(text, end="\n\n")


@quiet_libraries()
def check(settings: Settings, output: Console | None = None) -> CheckResult:
    inspection = Inspection(settings)
    if inspection.check_rows():
        inspection.check_model(whole_step=True)
    result = inspection.result
    if output:
        show_inspection(inspection, output)
        bad = bad_rows(result.findings)
        verdict = "Ready to train." if result.ok else "Not ready to train."
        output.print(
            f"Checked {result.rows:,} rows; {bad:,} {'has' if bad == 1 else 'have'} errors. {verdict}"
        )
    return result
