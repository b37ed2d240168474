"""The heaviest step, tried for real. No weight changes, and no gradient or random state is left behind."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vlmtune.checks.scoring_time import scoring_seconds
from vlmtune.data.sample import name_rows
from vlmtune.engine.backend import Backend
from vlmtune.engine.failure import explain_failure
from vlmtune.engine.feed import Feed
from vlmtune.engine.loss_scale import LossScale, NonFinite
from vlmtune.engine.plan import Plan
from vlmtune.engine.run import Run
from vlmtune.findings import Finding, InputError
from vlmtune.settings.schema import PARTS
from vlmtune.tasks.base import Example, Objective, Step
from vlmtune.tuning.base_model import weight_stamps
from vlmtune.tuning.device import dtype_name, free_memory, is_out_of_memory, peak_memory, reset_peak_memory
from vlmtune.tuning.model import Model
from vlmtune.tuning.parts import PART_NAMES
from vlmtune.tuning.passed_checks import PassedCheck, is_remembered

# AdamW's two float32 moments, which the first update will allocate.
STATE_BYTES_A_WEIGHT = {"adamw": 8, "adamw_8bit": 2, "sgd": 0}


@dataclass(frozen=True)
class Forecast:
    seconds: float
    peak_bytes: int
    # If answers are as long as the true ones, and if the base model's run to their limit.
    scoring_seconds: tuple[float, float] | None = None


def heaviest_rows(objective: Objective, plan: Plan, whole_step: bool) -> list[Example]:
    """Memory peaks within one micro-batch, so before training the heaviest one stands for its step."""

    def weight(rows: Sequence[Example]) -> int:
        return sum(row.tokens for row in rows)

    indices, examples = plan.heaviest_step(), plan.examples
    step = examples.take(indices)
    rows = step if whole_step else list(max(objective.microbatches(step), key=weight))
    longest = examples[index := int(examples.column("tokens").argmax())]
    if longest.tokens > weight(rows) / (len(rows) if whole_step else 1):
        rows = [
            *(row for row, own in zip(step, indices, strict=True) if whole_step and own != index),
            longest,
        ]
    if not any(row.media for row in rows):
        rows += examples.take(np.flatnonzero(examples.column("media"))[:1])
    return rows


def try_step(run: Run, whole_step: bool) -> tuple[list[Finding], Forecast | None]:
    """Before training, a trial that has passed stands as long as there is as much memory for it."""
    model, free = run.backend.model, free_memory(run.backend.model.device)
    passed = None if whole_step else _passed_trial(run)
    if passed and (known := passed.recall()) and free >= min(known["free"], known["peak_bytes"]):
        return [], Forecast(known["seconds"], known["peak_bytes"], scoring_seconds(run))
    reset_peak_memory(model.device)
    findings, forecast = _try(run, whole_step)
    if passed and forecast and not findings:
        passed.remember(seconds=forecast.seconds, peak_bytes=forecast.peak_bytes, free=free)
    return findings, forecast


def _passed_trial(run: Run) -> PassedCheck | None:
    """On a GPU the trial is quick. Rewards may change while nothing else does."""
    model, plan = run.backend.model, run.plan
    if model.device.type != "cpu" or run.backend.world.size > 1 or run.objective.on_policy:
        return None
    if not is_remembered(model) or not (weights := weight_stamps(model.settings)):
        return None
    return PassedCheck(model, ("trial", weights, plan.fingerprint(), run.data.task.chat_template))


def _try(run: Run, whole_step: bool) -> tuple[list[Finding], Forecast | None]:
    backend, model, meter = run.backend, run.backend.model, run.backend.model.meter
    held = [weight for weight in backend.trained.values() if weight.device.type == model.device.type]
    state = sum(weight.numel() for weight in held) * STATE_BYTES_A_WEIGHT[model.settings.optim]
    planned = Step(1, 0, heaviest_rows(run.objective, run.plan, whole_step), is_trial=True)
    # One micro-batch is not shared out: each rank must show that it can hold it.
    feed = Feed(run.objective, [planned], backend, meter, None if whole_step else list)
    step = None
    model.train(True)
    try:
        with meter.measure("trial"), feed:
            reserved = torch.empty(
                state * (model.device.type == "cuda"), dtype=torch.uint8, device=model.device
            )
            step = feed.next_step()
            backend.compute_gradients(feed, step, LossScale.for_dtype(model.dtype))
        findings = _parts_without_gradient(backend)
        backend.discard_gradients()
        peak = peak_memory(model.device) + state - len(reserved)
        seconds = _expected_seconds(run, planned)
    except Exception as error:
        if step:
            shares = backend.shares(step.examples) if whole_step else [step.examples] * backend.world.size
            failures = _failure(model, error, explain_failure(run, step, shares, error))
        elif isinstance(error, InputError):
            failures = error.findings
        else:
            failures = _failure(
                model, error, f"{name_rows([row.sample for row in planned.examples])}: {error}"
            )
        if backend.world.size > 1:  # the others may be waiting for this rank, and must be told
            raise InputError(*failures) from None
        return failures, None
    finally:
        model.train(False)
    return findings, Forecast(seconds, peak, scoring_seconds(run))


def _parts_without_gradient(backend: Backend) -> list[Finding]:
    findings, model, moved = [], backend.model, backend.parts_with_gradient()
    trained = {model.part_of(name) for name in model.trained_parameters()}
    for part in PARTS:
        if part in trained - moved:
            message = f"The {PART_NAMES[part]} is set to train, but gets no gradient from these rows."
            fix = f"Set {part}_tuning frozen, or train on rows that use it."
            findings.append(Finding("no-gradient", message, fix))
    return findings


def _expected_seconds(run: Run, tried: Step) -> float:
    plan, meter = run.plan, run.backend.model.meter
    seconds, tower_seconds = meter.seconds["trial"], meter.seconds["tower"]
    scale = (
        plan.passes * int(plan.examples.column("tokens").sum()) / sum(each.tokens for each in tried.examples)
    )
    if not meter.work["tower_runs"] or not run.objective.caches_features:
        return (seconds + tower_seconds) * scale
    firsts = np.unique(plan.examples.column("media"), return_index=True)[1]
    share = plan.passes if plan.settings.streaming else min(1, plan.passes)
    distinct = int(plan.examples.column("media_count")[firsts].sum()) * share
    return seconds * scale + tower_seconds / meter.work["tower_runs"] * distinct


def _failure(model: Model, error: Exception, explanation: str) -> list[Finding]:
    tried = f"The trial step failed on {explanation}"
    if "not implemented for" in str(error):
        message = f"An operation has no {dtype_name(model.dtype)} kernel on {model.device.type}. {tried}"
        return [Finding("no-kernel", message, "Set dtype float32.")]
    if is_out_of_memory(error):
        return [Finding("out-of-memory", tried, "Make the heaviest rows lighter, or use a larger device.")]
    if isinstance(error, NonFinite):
        wider = "bfloat16, which takes no more memory" if model.dtype == torch.float16 else "float32"
        return [Finding("non-finite", tried, f"Set dtype {wider}, or check the model's weights.")]
    return [Finding("trial-failed", tried, "Try fast false or dtype float32.")]
