"""`eval`, `predict` and `load_model`."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlmtune.checks.held_out import split_of
from vlmtune.checks.rows import without_trained
from vlmtune.console import console, notice
from vlmtune.corpus.examples import Examples, is_among
from vlmtune.corpus.loading import encode_rows, find_rows
from vlmtune.data.reading import Reading
from vlmtune.engine.evaluation import Assessment, assess, prediction_records
from vlmtune.engine.parallel.world import World
from vlmtune.engine.runner import Runner
from vlmtune.engine.split import Split
from vlmtune.families.spec import Tensors
from vlmtune.finding_text import findings_text
from vlmtune.findings import Finding, InputError
from vlmtune.results import CheckResult, EvalResult
from vlmtune.settings.rows import read_rows
from vlmtune.settings.run_file import RUN_FILE, read_run_file, with_real_path
from vlmtune.settings.schema import Settings
from vlmtune.tasks.base import without_errors
from vlmtune.tasks.registry import TASKS, make_task
from vlmtune.workflows.opening import OpenedRun, open_run
from vlmtune.workflows.quiet import quiet_libraries

MEDIA_FOLDERS = ("image_folder", "video_folder")


@quiet_libraries()
def evaluate(run: str, overrides: dict[str, Any], with_base: bool = True) -> EvalResult:
    opened = open_run(run, overrides, forget=["max_eval_answers"])
    if overrides.keys() & {"temperature", "top_p", "top_k"}:
        notice("Answers that are scored are greedy. temperature, top_p and top_k are for predict.")
    settings, split = opened.tuned, split_of(Path(run).expanduser()) or Split()
    if "reward_funcs" not in overrides:
        _refuse_code_from(Path(opened.source))
    inherited_folders = [name for name in MEDIA_FOLDERS if name not in overrides]
    if paths := settings.data_path if overrides.get("data_path") else settings.eval_data_path:
        # The run's dataset_split is what it trained on, and its eval_dataset_split is of its own held-out data.
        inherited = settings.eval_dataset_split if paths == settings.eval_data_path else None
        name = overrides.get("eval_dataset_split") or overrides.get("dataset_split") or inherited
        rows = _read(
            settings.model_copy(update={"eval_dataset_split": name and str(name)}), paths, inherited_folders
        )
    elif settings.eval_fraction and len(split.held_out):
        rows = _held_out_part(opened, split)
    else:
        message = "No data was named, and this model has no held-out rows on record."
        raise InputError(Finding("missing-setting", message, "Add --data_path FILE."))
    reference: Tensors = {}
    base, needs_base = None, TASKS[settings.task].needs_reference(settings)
    if opened.base and needs_base:
        base, _ = _assess(opened, opened.base, rows, split, reference, is_base=True)
        gc.collect()  # one model must leave the device before the next
    tuned, is_held_out = _assess(opened, settings, rows, split, reference, is_base=False)
    if opened.base and with_base and not needs_base:
        gc.collect()
        try:
            base, _ = _assess(opened, opened.base, rows, split, reference, is_base=True)
        except InputError as error:
            notice(f"The base model is not scored. {error}")
    if needs_base and not base:
        notice("This model has no base, so the scores that compare it with its reference are left out.")
        kept = {k: v for k, v in tuned.scores.items() if not k.startswith(("loss", "reward", "kl"))}
        tuned = replace(tuned, scores=kept)
    base = base if with_base else None
    records = prediction_records(
        tuned.predictions, [each.answer for each in base.predictions] if base else [], tuned.examples
    )
    count = len({(record["file"], record["row"]) for record in records})
    return EvalResult(count, tuned.scores, base.scores if base else None, records, is_held_out)


def _refuse_code_from(folder: Path) -> None:
    """A run may be a stranger's. One's own names its reward files by their real paths, and they lie elsewhere."""
    saved = read_run_file(folder / RUN_FILE) if (folder / RUN_FILE).is_file() else {}
    for reward in Settings(reward_funcs=saved.get("reward_funcs")).reward_funcs:
        file = Path(reward.rpartition(":")[0])
        if ":" in reward and (reward != with_real_path(reward) or file.is_relative_to(folder.resolve())):
            message = f"Scoring this run would run the code in {file}, which may have come with it."
            raise InputError(Finding("bad-reward", message, "If you trust it, name it with --reward_funcs."))


def _held_out_part(opened: OpenedRun, split: Split) -> Reading[Any]:
    """The rows that `eval_fraction` held out, found by their content wherever they stand now."""
    rows = find_rows(opened.tuned, opened.tuned.data_path)
    if not (rows.reading.samples or rows.is_large):
        return rows.reading
    encoded, wanted = encode_rows(rows, opened.task(opened.tuned)), np.unique(split.held_out)
    found = encoded.examples.where(is_among(encoded.examples.column("row_digest"), wanted))
    if missing := len(np.setdiff1d(wanted, found.column("row_digest"))):
        message = (
            f"{missing} of the run's {len(wanted)} held-out rows, or their media, are gone or have changed."
        )
        finding = Finding(
            "held-out-changed", message, "Restore them, or set on_bad_row skip to score the rest."
        )
        if opened.tuned.on_bad_row != "skip":
            raise InputError(finding)
        notice(message)
    return Reading([example.sample for example in found], rows=encoded.rows)


def _read(settings: Settings, paths: Sequence[str], inherited: list[str]) -> Reading[Any]:
    """The run's media folders serve other data only if its media are not beside it."""
    if any(getattr(settings, name) for name in inherited):
        rows = read_rows(settings.model_copy(update=dict.fromkeys(inherited)), paths, held_out=True)
        media = (source for sample in rows.samples for source in sample.media)
        if (first := next(media, None)) and Path(first.location).exists():
            return rows
    return read_rows(settings, paths, held_out=True)


def _assess(
    opened: OpenedRun, settings: Settings, rows: Reading[Any], split: Split, reference: Tensors, is_base: bool
) -> tuple[Assessment, bool]:
    """The scores, and whether they are of held-out rows. Trained rows are scored only if there are no others."""

    def require_sound(findings: list[Finding], usable: Sequence[object]) -> None:
        result = CheckResult.of(rows.rows, findings, settings.on_bad_row == "skip")
        if not result.ok:
            raise InputError(*result.findings)
        if not usable:
            raise InputError(
                *result.findings, Finding("no-rows", "No row is left to score.", "Name other data.")
            )

    if not rows.samples:
        require_sound(rows.findings, [])
    task = opened.task(settings)
    examples, findings = task.encode(rows.samples)
    findings = rows.findings + findings
    require_sound(findings, examples)
    model = task.load(training=False)
    findings += task.verify(model, examples)
    examples = without_errors(examples, findings)
    require_sound(findings, examples)
    kept, seen = without_trained(Examples.of(examples), Examples([]), split)
    unseen = list(kept)
    if not unseen:
        message = "The model was trained on all these rows, so their scores say nothing about new ones."
        seen = [
            Finding(
                "eval-in-training",
                message,
                "Name other data, or none for the run's held-out rows.",
                "warning",
            )
        ]
    examples, findings = unseen or examples, findings + seen
    if findings and not is_base:
        console.print(findings_text(findings))
    runner = Runner(model, World())
    objective = task.objective(model, examples, runner)
    objective.state.update(reference)
    if is_base and task.needs_reference(settings):
        objective.begin(examples, runner)
        reference.update(objective.state)
    return assess(runner, objective, examples, is_base), bool(unseen)


@quiet_libraries()
def load_model(source: str, dtype: torch.dtype | str, device: torch.device | str) -> Any:
    opened = open_run(source, {})
    settings = opened.tuned
    if settings.task == "grounding":  # its checkpoints may be bare files, which only the task opens
        network: Any = make_task(settings.model_copy(update={"device": "cpu"})).load(training=False).network
        return network.to(device, None if dtype == "auto" else dtype)
    return opened.model(dtype, torch.device(device))
