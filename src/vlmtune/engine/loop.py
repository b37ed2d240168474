"""The training loop of every task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from safetensors.torch import save_file

from vlmtune.data.sample import name_rows
from vlmtune.engine.best_step import Best, needs_answers
from vlmtune.engine.evaluation import Assessment, assess, held_out_metrics
from vlmtune.engine.events import Event, EventLog, eval_values
from vlmtune.engine.failure import explain_failure, is_shared
from vlmtune.engine.feed import Feed
from vlmtune.engine.hard_rows import HardRows
from vlmtune.engine.loss_scale import LossScale
from vlmtune.engine.manifest import COMPLETIONS, OBJECTIVE_STATE, PROGRESS
from vlmtune.engine.optimizer import rate_schedule
from vlmtune.engine.parallel.world import is_lost_contact
from vlmtune.engine.run import Run
from vlmtune.engine.run_folder import RunFolder, versioned_json
from vlmtune.engine.signals import deferred_signals
from vlmtune.findings import InputError, RunError
from vlmtune.settings.run_file import RUN_FILE, run_file_text
from vlmtune.tasks.base import Step
from vlmtune.tuning.device import release_memory
from vlmtune.tuning.serving import Record


@dataclass
class Progress:
    """With the weights and the optimizer's state, all that a run needs to continue exactly."""

    plan: str
    loss_scale: dict[str, Any]
    step: int = 0
    metrics_lines: int = 0
    train_seconds: float = 0.0
    before: dict[str, float] | None = None
    base_answers: list[str] = field(default_factory=list)
    step_rows: int = 0
    # A digest of the rows and settings that `before` and `base_answers` are about.
    held_out: str = ""
    # Set in a checkpoint that was saved because this step's evaluation failed.
    eval_is_due: bool = False
    best: Best = field(default_factory=Best)
    hard_rows: HardRows = field(default_factory=HardRows)

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Progress":
        best, hard_rows = Best(**values.pop("best", {})), HardRows(**values.pop("hard_rows", {}))
        return cls(**values, best=best, hard_rows=hard_rows)


class Loop:
    def __init__(
        self,
        run: Run,
        record: Record,
        folder: RunFolder,
        log: EventLog,
        progress: Progress,
        elapsed: Callable[[], float],
        write_rows: Callable[[], None] = lambda: None,
    ) -> None:
        """`write_rows` brings the folder's record of the rows up to date, before each checkpoint."""
        self.write_rows = write_rows
        self.run, self.backend, self.plan, self.held_out = run, run.backend, run.plan, run.data.held_out
        self.model, self.settings, self.world = run.backend.model, run.backend.settings, run.backend.world
        self.record, self.folder, self.log, self.progress, self.elapsed = (
            record,
            folder,
            log,
            progress,
            elapsed,
        )
        self.scale = LossScale(**progress.loss_scale)
        self.lr_scale = rate_schedule(self.settings, self.plan.total_steps)
        self.saved_step = progress.step
        # The best step's answers, if this process has generated them.
        self.best_assessment: Assessment | None = None

    def train(self) -> None:
        settings, plan, progress = self.settings, self.plan, self.progress
        feed = Feed(self.run.objective, plan.steps(after=progress.step), self.backend, self.model.meter)
        self.model.train(True)
        with deferred_signals() as stop, feed:
            self.evaluate_if_due()
            while progress.step < plan.total_steps and not progress.best.is_out_of_patience(settings):
                event = self.take_step(feed)
                is_last = progress.step == plan.total_steps
                is_due = plan.is_due(progress.step, settings.eval_strategy, settings.eval_steps)
                progress.eval_is_due = bool(self.held_out) and (
                    settings.selects_a_step if is_last else is_due
                )
                with self.saving_on_failure(), self.world.agreeing():
                    self.log.write(event)
                self.evaluate_if_due()
                is_due = plan.is_due(progress.step, settings.save_strategy, settings.save_steps)
                is_last = is_last or progress.best.is_out_of_patience(settings)
                if is_due or (is_last and settings.save_strategy != "no"):
                    self.save_checkpoint()
                if self.world.all_reduce_max(stop.is_set()):
                    self.save_checkpoint()
                    raise RunError(
                        f"Stopped after step {progress.step}, which is saved. Continue with --resume."
                    )

    def take_step(self, feed: Feed) -> Event:
        started, meter = perf_counter(), self.model.meter
        with self.saving_on_failure():
            step = feed.next_step()
            if step.shown:
                self.folder.write_json(COMPLETIONS, {"step": step.number, "rows": step.shown})
        shares = self.backend.shares(step.examples)
        with self.world.during(partial(self.whereabouts, step)), meter.measure("language_model"):
            try:
                result = self.backend.compute_gradients(feed, step, self.scale)
            except Exception as error:
                explanation = explain_failure(self.run, step, shares, error)
                message = f"Step {step.number} failed on {explanation}\nNo update was made from this step."
                raise RunError(f"{message} {self.save_after(error)}".rstrip()) from error
            limit = self.settings.max_grad_norm
            clipping = min(1.0, limit / (result.grad_norm + 1e-6)) if limit else 1.0
            with meter.measure("optimizer"):
                rate = self.backend.update(self.lr_scale(step.number), clipping / self.scale.value)
        self.scale.record_success(self.model.dtype)
        self.progress.step = step.number
        self.progress.hard_rows.add(step, result.row_losses)
        tokens = [sum(row.tokens for row in share) for share in shares]
        return self.event(
            loss=result.loss,
            learning_rate=rate,
            grad_norm=result.grad_norm,
            rows=len(step.examples),
            tokens=sum(tokens),
            seconds=round(perf_counter() - started, 4),
            **({"rank_tokens": tokens} if len(tokens) > 1 else {}),
            **result.metrics,
        )

    def evaluate_if_due(self) -> None:
        settings, progress, objective = self.settings, self.progress, self.run.objective
        if not (progress.eval_is_due and self.held_out):
            progress.eval_is_due = False
            return
        with self.saving_on_failure():
            with self.backend.using_weights(self.backend.ema) if settings.selects_a_step else nullcontext():
                answered = assess(self.backend, objective, self.held_out) if needs_answers(settings) else None
                scores = (
                    answered.scores if answered else held_out_metrics(self.backend, objective, self.held_out)
                )
            former = progress.best
            best = former.after(progress.step, scores, settings) if settings.selects_a_step else former
            with self.world.agreeing():
                self.log.write(self.event(**eval_values(scores)))
        progress.eval_is_due, progress.best = False, best
        if best.step != former.step and settings.ends_with_best:
            self.best_assessment = answered
            self.save_best(former.step)

    def save_best(self, former: int) -> None:
        """The best before it goes, unless `save_strategy` asked for that step."""
        self.save_checkpoint()
        is_wanted = self.plan.is_due(former, self.settings.save_strategy, self.settings.save_steps)
        if not is_wanted and self.folder.checkpoint(former) in self.folder.checkpoints():
            self.folder.remove(self.folder.checkpoint(former))

    def event(self, **values: Any) -> Event:
        step = self.progress.step
        return {"step": step, "epoch": round(step / self.plan.steps_an_epoch, 4), **values}

    def whereabouts(self, step: Step, rank: int) -> str:
        rows = name_rows([row.sample for row in self.backend.shares(step.examples)[rank]])
        return f"in step {step.number}, on {rows or 'no rows'}"

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """For the work between two steps, when the weights and the optimizer's state are whole."""
        try:
            yield
        except Exception as error:
            if is_lost_contact(error):
                raise
            cause = (
                str(error) if isinstance(error, RunError | InputError) else f"{type(error).__name__}: {error}"
            )
            message = f"The run failed after step {self.progress.step}. {cause}\n{self.save_after(error)}"
            raise RunError(message.rstrip()) from error

    def save_after(self, error: Exception) -> str:
        """Save the finished steps, which takes every rank. Returns a sentence on what is saved."""
        step = self.progress.step
        if self.world.size == 1 or is_shared(error):
            self.world.activity = None  # a rank that is silent while it writes has not died
            with suppress(Exception):  # a device that has failed gives nothing back
                self.write_checkpoint()
        if self.saved_step == step:
            return f"checkpoint-{step} holds the finished steps; continue with --resume." if step else ""
        if self.saved_step:
            return f"The steps since checkpoint-{self.saved_step}, which is whole, could not be saved."
        return "The finished steps could not be saved."

    def save_checkpoint(self) -> None:
        with self.model.meter.measure("saving"):
            release_memory()  # or saving's buffers would come on top of the heaviest step's
            self.write_checkpoint()

    def write_checkpoint(self) -> None:
        progress = self.progress
        if self.saved_step == progress.step:
            return
        progress.plan = self.plan.fingerprint(progress.step)
        self.write_rows()
        with self.folder.new_checkpoint(progress.step, self.settings.save_total_limit) as place:
            self.backend.save_checkpoint(place, self.record)
            progress.loss_scale, progress.metrics_lines = asdict(self.scale), self.log.lines
            if self.world.is_main:
                (place / RUN_FILE).write_text(run_file_text(self.settings), encoding="utf-8")
                if self.run.objective.state:
                    save_file(self.run.objective.state, place / OBJECTIVE_STATE)
                values = asdict(progress) | {"train_seconds": self.elapsed()}
                (place / PROGRESS).write_text(versioned_json(values))
        self.saved_step = progress.step
