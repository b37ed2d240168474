"""Held-out loss, answers and scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from vlmtune.console import progress
from vlmtune.engine.backend import Backend
from vlmtune.tasks.base import Example, Prediction, Step


@dataclass(frozen=True)
class Assessment:
    scores: dict[str, float]
    predictions: list[Prediction]


def _in_chunks(examples: Sequence[Example], size: int) -> list[Sequence[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


@torch.no_grad()
def held_out_loss(backend: Backend, examples: Sequence[Example]) -> float:
    task, step, own = backend.task, Step(0, 0, examples), backend.own_rows(examples)
    task.set_training(False)

    def own_loss() -> float:
        total = torch.zeros((), device=task.device)
        for chunk in _in_chunks(own, 64):
            for rows in task.passes(chunk):
                total += task.module(task.collate(rows, step))
            advance(len(chunk))
        return total.item()

    with task.clock.measure("evaluation"), progress("Held-out loss", len(own)) as advance:
        return sum(backend.world.gather(backend.apart(own_loss, examples)))


def assess(backend: Backend, examples: Sequence[Example]) -> Assessment:
    task, own = backend.task, backend.own_rows(examples)
    loss = held_out_loss(backend, examples)

    def own_predictions() -> list[Prediction]:
        predictions = []
        for chunk in _in_chunks(own, task.settings.per_device_eval_batch_size):
            predictions += task.generate(chunk)
            advance(len(chunk))
        return predictions

    with task.clock.measure("evaluation"), progress("Answering", len(own)) as advance:
        shares = backend.world.gather(backend.apart(own_predictions, examples))
    places = {(each.sample.file, each.sample.row): place for place, each in enumerate(examples)}
    predictions = sorted(chain(*shares), key=lambda each: places[each.sample.file, each.sample.row])
    return Assessment(task.score(predictions) | {"loss": loss}, predictions)


def prediction_records(
    predictions: Sequence[Prediction], base_answers: Sequence[str]
) -> list[dict[str, Any]]:
    """The lines of predictions.jsonl."""
    return [
        {
            "file": each.sample.file,
            "row": each.sample.row,
            "images": [image.location for image in getattr(each.sample, "images", ())],
            "videos": [video.location for video in getattr(each.sample, "videos", ())],
            "question": each.question,
            "truth": each.truth,
            "base": base_answers[index] if len(base_answers) == len(predictions) else None,
            "answer": each.answer,
            **({"details": each.details} if each.details else {}),
        }
        for index, each in enumerate(predictions)
    ]
