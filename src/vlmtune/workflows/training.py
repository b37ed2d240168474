"""`train`: check, score, loop, save, score again."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import xxhash

from vlmtune.checks.held_out import last_checkpoint
from vlmtune.console import console, notice, say
from vlmtune.data.sample import Row
from vlmtune.engine.best_step import Best, criterion_of, metric_in
from vlmtune.engine.display import TimeLeft, progress_display
from vlmtune.engine.evaluation import Assessment, assess, prediction_records
from vlmtune.engine.events import EventLog, Follower, eval_values
from vlmtune.engine.loop import Loop, Progress
from vlmtune.engine.manifest import FINDINGS, GITIGNORE, HARD_ROWS, PREDICTIONS, SPLIT, SUMMARY
from vlmtune.engine.parallel.choice import with_engine
from vlmtune.engine.parallel.folder import SharedFolder
from vlmtune.engine.parallel.joining import joined
from vlmtune.engine.parallel.world import World
from vlmtune.engine.run import Run
from vlmtune.engine.run_folder import RunFolder
from vlmtune.engine.signals import deferred_signals
from vlmtune.engine.split import distinct
from vlmtune.engine.streaming import StreamingPlan
from vlmtune.engine.trackers import trackers
from vlmtune.findings import Finding, InputError, RunError
from vlmtune.media.sources import EMBEDDED
from vlmtune.report.answers import CARDS
from vlmtune.report.run_report import keep_current
from vlmtune.results import CheckResult, TrainResult, bad_rows
from vlmtune.settings.run_file import RUN_FILE, run_file_text
from vlmtune.settings.schema import Settings
from vlmtune.tasks.language import LanguageTask
from vlmtune.tuning.base_model import pinned
from vlmtune.tuning.device import dtype_name, find_device, find_dtype, peak_memory, release_memory
from vlmtune.tuning.serving import Record
from vlmtune.workflows.checking import show_inspection
from vlmtune.workflows.output_dir import require_free
from vlmtune.workflows.quiet import quiet_libraries
from vlmtune.workflows.resuming import restore, restore_objective, starting_point
from vlmtune.workflows.setup import inspect


@quiet_libraries()
def train(settings: Settings) -> TrainResult:
    if not settings.output_dir:
        raise InputError(Finding("missing-setting", "No run folder was named.", "Add --output_dir FOLDER."))
    if settings.gpu_memory:
        notice("gpu_memory has no effect on train; it is for `vlmtune check`.")
    settings = with_engine(settings)
    with joined(settings) as world:
        result = _train(_resolved(settings), SharedFolder(str(settings.output_dir), world), world)
    release_memory()
    return result


def _train(settings: Settings, folder: SharedFolder, world: World) -> TrainResult:
    started = perf_counter()
    require_free(settings, folder)
    inspection = inspect(settings, world, whole_step=False)
    checked, run = inspection.result, inspection.run
    if not (checked.ok and run):
        raise InputError(*checked.findings)
    show_inspection(inspection, console)
    if skipped := bad_rows(checked.findings):
        notice(f"{skipped} rows with errors are skipped; {FINDINGS} in the run folder lists them.")
    if settings.eval_strategy != "no" and not run.data.held_out:
        notice("eval_strategy has no effect without eval_data_path or eval_fraction.")
    started += inspection.loading_seconds
    run.backend.model.meter.start_run(check_seconds=perf_counter() - started)

    with folder.claimed():
        require_free(settings, folder)  # another run may have finished there during the check
        if world.size > 1 and (settings.resume or settings.parallel != "ddp"):
            folder.require_shared()
        progress = starting_point(run)
        if checkpoint := last_checkpoint(settings):
            restore_objective(run.objective, checkpoint)
        # A score that these rows do not have must be refused before an older run is replaced.
        if has_begun := bool(checkpoint or settings.selects_a_step):
            _begin(run, progress)
        if checkpoint:
            restore(run.backend, checkpoint)
            say(f"Resuming after step {progress.step}.")
        _resume_selection(run, folder, progress)
        world.barrier()  # before the main rank changes the folder that the others have just read
        origin, shown = started - progress.train_seconds, [each.sample for each in run.data.held_out]
        with keep_current(folder.path, shown) if world.is_main else nullcontext(lambda _: None) as report:
            _write_start(run, checked, folder, progress)
            if not has_begun:
                _begin(run, progress)
            after = _loop_and_finish(run, checked, folder, progress, lambda: perf_counter() - origin, report)
            shown += _rows_with_embedded_media(run, progress)
            seconds, scores = round(perf_counter() - origin, 2), after.scores if after else None
            result = TrainResult(
                output_dir=folder.path,
                steps=progress.step,
                train_seconds=seconds,
                rows_skipped=bad_rows(_all_checked(run, checked).findings),
                before=progress.before,
                after=scores,
                best_step=(settings.ends_with_best and progress.best.step) or None,
            )
            _write_summary(run, result, folder)
            return result


def _resolved(settings: Settings) -> Settings:
    """With the values that `auto` and the defaults stand for, as run.yaml records them."""
    update: dict[str, Any] = {"dtype": dtype_name(find_dtype(settings, find_device(settings)))}
    return pinned(settings.model_copy(update=update))


def _begin(run: Run, progress: Progress) -> None:
    """All that needs the starting weights. A checkpoint may already have the scores of these very rows."""
    objective, held_out = run.objective, run.data.held_out
    objective.begin(run.plan.reached().followed_by(held_out), run.backend)
    rows = [example.identity for example in held_out]
    cap, schema = run.backend.settings.max_eval_answers, run.backend.settings.json_schema
    limits = [objective.answer_limit(held_out), *(each for each in (cap, schema) if each is not None)]
    digest = xxhash.xxh3_64_hexdigest(repr((rows, *limits)).encode())
    if progress.held_out == digest:
        return
    progress.held_out, progress.before, progress.base_answers = digest, None, []
    if held_out:
        before = assess(run.backend, objective, held_out, is_base=True)
        progress.before, progress.base_answers = before.scores, [each.answer for each in before.predictions]


def _resume_selection(run: Run, folder: RunFolder, progress: Progress) -> None:
    """The best step so far stands only if it was chosen in the same way, and is still there."""
    settings, best = run.backend.settings, progress.best
    if settings.selects_a_step:
        metric_in(progress.before or {}, settings)
    criterion = criterion_of(settings, run.data.held_out)
    is_gone = (
        settings.ends_with_best and best.step and folder.checkpoint(best.step) not in folder.checkpoints()
    )
    if criterion != best.criterion or is_gone:
        if criterion and best.step:
            why = (
                f"checkpoint-{best.step} is gone"
                if is_gone
                else "The score or the held-out rows have changed"
            )
            notice(f"{why}, so the best step is sought from step {progress.step} on.")
        progress.best = Best(criterion)
        progress.eval_is_due = progress.eval_is_due or bool(criterion and progress.step)


def _write_start(run: Run, checked: CheckResult, folder: RunFolder, progress: Progress) -> None:
    settings = run.backend.settings
    if not progress.step:
        folder.clear()
    elif progress.step < run.plan.total_steps and not progress.best.is_out_of_patience(settings):
        folder.clear_results()
    if not folder.allow_publishing():
        notice(
            f"{folder.path / GITIGNORE} is yours and stays, so it decides whether a run's rows get published."
        )
    folder.prune(settings.save_total_limit)  # a run may have been killed before it could
    folder.write_text(RUN_FILE, run_file_text(settings))
    _write_rows(run, checked, folder)


def _all_checked(run: Run, checked: CheckResult) -> CheckResult:
    """With what a stream has shown since the check."""
    if not isinstance(plan := run.plan, StreamingPlan):
        return checked
    findings = [*checked.findings, *plan.found.kept, *plan.found.summary()]
    return CheckResult.of(checked.rows + plan.rows_checked, findings, skip_bad_rows=True)


def _write_rows(run: Run, checked: CheckResult, folder: RunFolder) -> None:
    split = run.data.split
    if isinstance(run.plan, StreamingPlan):
        split = replace(split, trained=distinct(split.trained, run.plan.subjects()))
    folder.write_json(
        FINDINGS, _all_checked(run, checked).to_dict() | {"planned_steps": run.plan.total_steps}
    )
    folder.write_json(SPLIT, split.to_dict())


def _loop_and_finish(
    run: Run,
    checked: CheckResult,
    folder: RunFolder,
    progress: Progress,
    elapsed: Callable[[], float],
    report: Follower,
) -> Assessment | None:
    backend, plan, settings = run.backend, run.plan, run.backend.settings
    family = run.data.task.preprocessor.family if isinstance(run.data.task, LanguageTask) else None
    record = Record.of_training(settings, [each.sample for each in run.data.training.representatives], family)
    interval = plan.every(settings.logging_steps)
    write_rows = partial(_write_rows, run, checked, folder) if settings.streaming else lambda: None
    tracked = settings if backend.world.is_main else settings.model_copy(update={"report_to": []})
    with trackers(tracked, folder.path, progress.step, interval) as track:
        if progress.before and not progress.step:
            track({"step": 0, **eval_values(progress.before)})
        uncached = plan.steps_an_epoch if run.objective.caches_features else plan.total_steps
        time_left = TimeLeft(plan.total_steps, uncached, backend.model.meter)
        with progress_display(progress.step, time_left, interval, settings.metric_for_best_model) as show:
            log = EventLog(folder, progress.metrics_lines, [show, track, report])
            loop = Loop(run, record, folder, log, progress, elapsed, write_rows)
            loop.train()
        write_rows()
        _take_final_weights(run, folder, progress)
        if ranking := progress.hard_rows.ranking():
            _write_lines(folder, HARD_ROWS, ranking)
        with deferred_signals() as stop, backend.model.meter.measure("saving"), folder.final_model() as place:
            backend.save_model(place, record)
        if not run.data.held_out:
            return None
        if backend.world.all_reduce_max(stop.is_set()):
            raise RunError(f"Stopped with the model saved. `vlmtune eval {folder.path}` scores it.")
        try:
            after = loop.best_assessment or assess(backend, run.objective, run.data.held_out)
        except RunError as error:
            advice = f"Restore what is missing, and run `vlmtune eval {folder.path}`."
            raise RunError(f"The model is saved, but not its scores. {error} {advice}") from None
        if not settings.selects_a_step:  # else the loop has logged its last step's
            EventLog(folder, log.lines, [track]).write(loop.event(**eval_values(after.scores)))
    _write_lines(
        folder, PREDICTIONS, prediction_records(after.predictions, progress.base_answers, after.examples)
    )
    return after


def _take_final_weights(run: Run, folder: RunFolder, progress: Progress) -> None:
    backend, best = run.backend, progress.best
    if progress.step < run.plan.total_steps:
        times = f"{best.evaluations_since} evaluation{'s' * (best.evaluations_since != 1)}"
        say(f"Stopping early: {backend.settings.metric_for_best_model} has not improved in {times}.")
    if backend.settings.ends_with_best and best.step not in (0, progress.step):
        try:
            restore(backend, folder.checkpoint(best.step))
        except InputError as error:
            raise RunError(f"The best step cannot be restored. {error}") from None
    backend.set_weights(backend.ema)


def _rows_with_embedded_media(run: Run, progress: Progress) -> list[Row]:
    """Of the hardest rows, those whose pictures the report cannot open by a path."""
    hardest = progress.hard_rows.ranking()[:CARDS]
    places = {(row["file"], row["row"]) for row in hardest if EMBEDDED in (*row["images"], *row["videos"])}
    return [example.sample for example in run.data.training.where(run.data.training.at_places(places))]


def _write_lines(folder: RunFolder, name: str, records: list[dict[str, Any]]) -> None:
    folder.write_text(name, "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))


def _write_summary(run: Run, result: TrainResult, folder: RunFolder) -> None:
    model, world = run.backend.model, run.backend.world
    summary = {
        name: value for name, value in vars(result).items() if name != "output_dir" and value is not None
    }
    summary["seconds"] = {activity: round(spent, 2) for activity, spent in model.meter.seconds.items()}
    works, peaks = zip(*world.gather((model.meter.work, peak_memory(model.device))), strict=True)
    summary |= {"work": dict(sum(works[1:], works[0])), "peak_memory": max(peaks)}
    folder.write_json(SUMMARY, summary | ({"rank_peak_memory": peaks} if len(peaks) > 1 else {}))
