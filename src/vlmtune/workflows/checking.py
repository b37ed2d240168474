"""`check`: the inspection alone."""

from collections.abc import Callable
from dataclasses import replace

from rich.console import Console

from vlmtune.checks.inspection import Inspection
from vlmtune.checks.memory import check_memory, usable
from vlmtune.checks.overview import overview
from vlmtune.console import size
from vlmtune.engine.parallel.choice import with_engine
from vlmtune.engine.parallel.joining import joined
from vlmtune.engine.parallel.launch import launch, must_launch
from vlmtune.finding_text import findings_text
from vlmtune.findings import Finding, InputError
from vlmtune.results import CheckResult, bad_rows
from vlmtune.settings.schema import Settings
from vlmtune.workflows.quiet import quiet_libraries


def show_inspection(inspection: Inspection, output: Console, with_findings: bool = True) -> None:
    findings = findings_text(inspection.result.findings if with_findings else [])
    for text in (overview(inspection, output.color_system is not None), findings):
        if text:
            output.print(text, end="\n\n")


def _estimate(inspection: Inspection) -> int | None:
    assert inspection.task is not None
    try:
        peak, findings = check_memory(inspection.task, inspection.training)
    except InputError as error:
        peak, findings = None, error.findings
    inspection.findings += findings
    return peak


def _inspect(settings: Settings) -> Inspection:
    """Of several ranks whose check fails, one returns, and the others raise `Echo`."""
    inspection = Inspection(settings)
    try:
        with joined(settings) as inspection.world:
            if inspection.check_rows():
                inspection.check_model(whole_step=True)
            if not inspection.result.ok:
                raise InputError(*inspection.findings)
    except InputError as error:
        inspection.findings += error.findings
    return inspection


@quiet_libraries()
def check(
    settings: Settings, output: Console | None = None, on_done: Callable[[Inspection], None] | None = None
) -> CheckResult:
    try:
        settings = with_engine(settings)
        if settings.gpu_memory is not None:
            dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
            inspection = Inspection(settings.model_copy(update={"device": "cpu", "dtype": dtype}))
            peak = _estimate(inspection) if inspection.check_rows() else None
        elif must_launch(settings):
            fields = launch("check", settings, shown=output is not None)
            fields["findings"] = [Finding(**each) for each in fields["findings"]]
            return CheckResult(**fields)
        else:
            inspection, peak = _inspect(settings), None
    except InputError as error:
        inspection, peak = Inspection(settings, findings=error.findings), None
    if inspection.result.ok and not inspection.world.is_lead:
        output = on_done = None
    result = replace(inspection.result, estimated_memory=peak)
    if output:
        output.quiet = False  # any rank may be the one that found the fault
        show_inspection(inspection, output)
        if peak and settings.gpu_memory:
            fits = "fits" if peak <= usable(settings.gpu_memory) else "does not fit"
            output.print(
                f"Estimated peak of tensors: {size(peak)}. The run {fits} in {size(settings.gpu_memory)}."
            )
        bad = bad_rows(result.findings)
        verdict = "Ready to train." if result.ok else "Not ready to train."
        output.print(
            f"Checked {result.rows:,} rows; {bad:,} {'has' if bad == 1 else 'have'} errors. {verdict}"
        )
    if on_done:
        on_done(inspection)
    return result
