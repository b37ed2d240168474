"""`predict` and `Predictor`: a model that is loaded once, and answers questions in batches."""

import gc
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any, TypeVar

from vlmtune.console import notice
from vlmtune.data.in_memory import as_row, plain_media
from vlmtune.data.marks import MARK, prompt_sample
from vlmtune.data.reading import Reading, prompts_of
from vlmtune.data.sample import Sample
from vlmtune.findings import Finding, InputError
from vlmtune.media.errors import MediaError
from vlmtune.results import CUT_NOTICE, Answer
from vlmtune.settings.json_schema import grammar_of
from vlmtune.settings.names import current_names
from vlmtune.settings.rows import read_options
from vlmtune.settings.schema import Settings
from vlmtune.tasks.base import Request, Responder
from vlmtune.tuning.device import is_out_of_memory
from vlmtune.tuning.model import Model
from vlmtune.workflows.opening import open_run
from vlmtune.workflows.quiet import quiet_libraries

R = TypeVar("R")

PER_CALL = (
    "max_new_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "json_schema",
    "per_device_eval_batch_size",
)
# A run's values of these were for its own rows.
NOT_INHERITED = (
    *("max_new_tokens", "temperature", "top_p", "top_k"),
    *("data_path", "data_weights", "dataset_split", "encoding", "on_bad_row", "streaming"),
)


class Session:
    """Threads may share it, and take turns."""

    @quiet_libraries()
    def __init__(self, run: str, overrides: dict[str, Any], as_base: bool = False) -> None:
        self.overrides = current_names(overrides, Settings.model_fields)
        self.opened = open_run(run, self.overrides, forget=NOT_INHERITED)
        self.settings = (as_base and self.opened.base) or self.opened.tuned
        self.question = self.opened.record.question
        self.lock = threading.Lock()
        self.model: Model | None = None
        self.responder: Responder | None = None
        self.request({})

    def load(self) -> Responder:
        with self.lock, quiet_libraries():
            if not self.responder:
                task = self.opened.task(self.settings)
                self.model = task.load(training=False)
                self.responder = task.responder(self.model)
            return self.responder

    def request(self, sampling: dict[str, Any], output_video: str | None = None) -> Request:
        if others := sorted(sampling.keys() - set(PER_CALL)):
            message = f"{others[0]} cannot be set for one call. These can: {', '.join(PER_CALL)}."
            raise InputError(Finding("bad-setting", message, "Give any other setting to Predictor()."))
        own = self.settings.model_dump(include=set(PER_CALL))
        settings = Settings(**own | {name: value for name, value in sampling.items() if value is not None})
        if settings.json_schema:
            grammar_of(settings.json_schema)
        is_narrowed = bool(settings.top_k or settings.top_p < 1)
        return Request(
            settings.max_new_tokens or Request.max_new_tokens,
            settings.per_device_eval_batch_size,
            float(is_narrowed) if settings.temperature is None else settings.temperature,
            settings.top_p,
            settings.top_k,
            settings.seed if (self.overrides | sampling).get("seed") is not None else None,
            settings.json_schema,
            output_video,
            bool(self.opened.record.boxes),
        )

    def ask(self, prompt: Any, images: Any, videos: Any, request: Request) -> Answer:
        """`prompt` is a text, a list of messages, or None for the run's sole question."""
        with _without_places():
            sample = self._sample(prompt, plain_media(images), plain_media(videos))
            [result] = self.answers([sample], request)
            if isinstance(result, InputError):
                raise result
        if result.is_cut:
            notice(f"{CUT_NOTICE} max_new_tokens is {request.max_new_tokens}; raise it for more.")
        return result

    def _sample(self, prompt: Any, images: list[Any], videos: list[Any]) -> Sample:
        if prompt is None or isinstance(prompt, str):
            if (text := self.question if prompt is None else prompt) is None:
                raise no_question()
            return prompt_sample(text, images, videos, self.settings.system_prompt, self.settings.allow_urls)
        media = {name: each for name, each in (("images", images), ("videos", videos)) if each}
        reading = self._read([{"messages": prompt, **media}], as_given=True)
        if not reading.samples:
            raise InputError(*reading.findings)
        return reading.samples[0]

    def ask_many(self, rows: Iterable[Any], request: Request) -> list[Answer]:
        if not (rows := [rows] if isinstance(rows, str | dict) else list(rows)):
            return []
        reading, skips = self._read(rows), self.settings.on_bad_row == "skip"
        errors = [each for each in reading.findings if each.severity == "error"]
        if any(not (skips and each.row) for each in errors):
            raise InputError(*errors)
        if self.question is None and all_unasked(reading.samples):
            raise no_question()
        results: list[tuple[int, Answer | InputError]] = [
            (record.row, InputError(*(each for each in errors if each.row == record.row)))
            for record in reading.rejected
        ]
        for batch in batches_by_media(dict(enumerate(reading.samples)), request.batch_size):
            samples = list(batch.values())
            for sample, answer in zip(samples, self.answers(samples, request), strict=True):
                if isinstance(answer, InputError) and not skips:
                    raise InputError(
                        *(replace(each, file=sample.file, row=sample.row) for each in answer.findings)
                    )
                results.append((sample.row, answer))
        return [as_answer(result) for _, result in sorted(results, key=lambda each: each[0])]

    def _read(self, rows: Sequence[Any], as_given: bool = False) -> Reading[Sample]:
        """Of the run's ways to read a file, rows in memory keep only its question_template."""
        own: dict[str, Any] = dict.fromkeys({"image_folder", "video_folder"} - self.overrides.keys())
        options = read_options(self.settings, default_question=self.question or "", **own)
        if as_given or "columns" not in self.overrides:
            options = replace(options, columns={})
        if as_given or not all(
            isinstance(row, dict) and not {"messages", "question"} & row.keys() for row in rows
        ):
            options = replace(
                options, question_template=None if as_given else self.overrides.get("question_template")
            )
        return prompts_of(map(as_row, rows), options)

    def answers(self, samples: Sequence[Sample], request: Request) -> list[Answer | InputError]:
        """A batch that fails is halved, until it fits in memory or the row at fault is alone."""
        respond = self.load()
        try:
            with self.lock, quiet_libraries():
                return respond(samples, request)
        except MediaError as error:
            finding = error.at()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fix = "Lower max_new_tokens, max_image_size or num_frames."
            finding = Finding("out-of-memory", "Answering ran out of memory.", fix)
        if len(samples) == 1:
            return [InputError(finding)]
        gc.collect()
        half = len(samples) // 2
        return self.answers(samples[:half], request) + self.answers(samples[half:], request)


def batches_by_media(rows: Mapping[int, R], size: int) -> Iterator[dict[int, R]]:
    """Rows about the same media follow the first of them, so that they share its features and its prefill."""
    groups: dict[object, list[int]] = defaultdict(list)
    for place, row in rows.items():
        groups[(isinstance(row, Sample) and row.media) or place].append(place)
    places = chain.from_iterable(groups.values())
    while batch := {place: rows[place] for place in islice(places, size)}:
        yield batch


def as_answer(result: Answer | InputError) -> Answer:
    if isinstance(result, Answer):
        return result
    return Answer("", "error", error=" ".join(each.message for each in result.findings))


def all_unasked(samples: Sequence[Sample]) -> bool:
    return bool(samples) and not any(MARK.sub("", each.turns[-1].text).strip() for each in samples)


def no_question() -> InputError:
    message = "No question was given, and the model was not trained on a single one."
    return InputError(Finding("missing-setting", message, "Add --prompt TEXT."))


@contextmanager
def _without_places() -> Iterator[None]:
    """One question is no row of a file."""
    try:
        yield
    except InputError as error:
        raise InputError(*(replace(each, file=None, row=None) for each in error.findings)) from None
