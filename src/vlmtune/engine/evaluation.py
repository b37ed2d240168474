"""Held-out loss, answers and scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from vlmtune.console import notice
from vlmtune.corpus.columns import row_digest, subjects
from vlmtune.data.sample import Row
from vlmtune.engine.runner import Runner
from vlmtune.scores.records import with_row_scores
from vlmtune.settings.schema import Settings
from vlmtune.tasks.base import Example, Loss, Objective, Prediction, Step

RECORD_KEYS = {
    *(
        "file",
        "row",
        "images",
        "videos",
        "question",
        "truth",
        "alternatives",
        "base",
        "answer",
        "finish_reason",
    ),
    *("confidence", "reasoning_content", "subject", "details", "scores", "held_out", "error", "usage"),
}


@dataclass(frozen=True)
class Assessment:
    scores: dict[str, Any]
    predictions: list[Prediction]
    # The rows that were answered.
    examples: Sequence[Example]


def held_out_metrics(runner: Runner, objective: Objective, examples: Sequence[Example]) -> dict[str, float]:
    """The loss, after whatever else the objective measures."""

    def losses(chunk: Sequence[Example]) -> list[Loss]:
        return [objective.collate(rows, step)() for rows in objective.microbatches(chunk)]

    with runner.model.meter.measure("evaluation"):
        step = objective.draw(Step(0, 0, examples, training=False), runner)
        parts, metrics, _ = runner.add_up(runner.infer(losses, step.examples, "Held-out loss"))
    return {**step.metrics, **metrics, "loss": step.metrics.get("loss", sum(parts))}


def answered_rows(examples: Sequence[Example], settings: Settings) -> Sequence[Example]:
    """Under `max_eval_answers` they are chosen by content, so that every run answers the same ones."""
    if settings.max_eval_answers is None:
        return examples
    places = sorted(range(len(examples)), key=lambda place: row_digest(examples[place]))
    return [examples[place] for place in sorted(places[: settings.max_eval_answers])]


def assess(
    runner: Runner, objective: Objective, examples: Sequence[Example], is_base: bool = False
) -> Assessment:
    metrics, limit = held_out_metrics(runner, objective, examples), objective.answer_limit(examples)
    if not (examples := answered_rows(examples, runner.settings)):
        return Assessment(metrics, [], [])
    # Several batches at a time, so that rows about one picture, or of about one length, can go together.
    size, ordered = 4 * runner.settings.per_device_eval_batch_size, _like_with_like(examples)
    with runner.model.meter.measure("evaluation"):
        own = runner.infer(lambda rows: objective.answer(rows, limit), ordered, "Answering", size)
    places = {(each.sample.file, each.sample.row): place for place, each in enumerate(examples)}
    predictions = sorted(
        chain(*runner.gather(own)), key=lambda each: places[each.sample.file, each.sample.row]
    )
    if cut := sum(each.answer.is_cut for each in predictions):
        share = f"{'Before tuning, ' if is_base else ''}{cut:,} of {len(predictions):,}"
        notice(f"{share} answers were cut, and are scored so. max_new_tokens is {limit}.")
    return Assessment({**objective.score(predictions), **metrics}, predictions, examples)


def row_record(sample: Row) -> dict[str, Any]:
    media = {kind: [each.location for each in getattr(sample, kind, ())] for kind in ("images", "videos")}
    return {"file": sample.file, "row": sample.row, **media}


def _like_with_like(examples: Sequence[Example]) -> list[Example]:
    lengths = {example.media: example.tokens for example in examples if example.media}
    return sorted(examples, key=lambda example: (lengths.get(example.media, example.tokens), example.media))


def prediction_records(
    predictions: Sequence[Prediction], base_answers: Sequence[str], examples: Sequence[Example]
) -> list[dict[str, Any]]:
    """The lines of predictions.jsonl."""
    about = {
        (each.sample.file, each.sample.row): "".join(f"{own:016x}" for own in subjects(each))
        for each in examples
    }
    records = [
        {
            **row_record(each.sample),
            "question": each.question,
            "truth": each.truth,
            **({"alternatives": list(each.alternatives)} if each.alternatives else {}),
            "base": str(base_answers[index]) if len(base_answers) == len(predictions) else None,
            "answer": str(each.answer),
            **({"reasoning_content": each.answer.reasoning_content} if each.answer.reasoning_content else {}),
            "finish_reason": each.answer.finish_reason,
            **({} if each.answer.confidence is None else {"confidence": round(each.answer.confidence, 4)}),
            "subject": about[each.sample.file, each.sample.row],
            **({"details": each.details} if each.details else {}),
            **_own_columns(each.sample.fields),
        }
        for index, each in enumerate(predictions)
    ]
    return with_row_scores(records)


def _own_columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those by which a user knows a row, such as its id."""
    plain = {str(name): value for name, value in fields.items() if isinstance(value, str | int)}
    return {f"input_{name}" if name in RECORD_KEYS else name: value for name, value in plain.items()}
