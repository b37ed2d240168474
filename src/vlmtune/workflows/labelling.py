"""`predict` over a file or a folder."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import xxhash

from vlmtune.console import console, notice, progress, say
from vlmtune.data.export import to_record
from vlmtune.data.names import SYNONYMS, plain_name
from vlmtune.data.reading import Reading
from vlmtune.data.records import Record as RawRow
from vlmtune.data.sample import Sample
from vlmtune.finding_text import findings_text
from vlmtune.findings import Finding, InputError
from vlmtune.results import Answer
from vlmtune.settings.json_schema import grammar_of
from vlmtune.settings.rows import read_prompts
from vlmtune.tasks.base import Request
from vlmtune.tuning.base_model import Base
from vlmtune.tuning.serving import Record
from vlmtune.vlm.template import THINKING
from vlmtune.workflows.answer_file import ASKED, RESULT, AnswerFile, Line
from vlmtune.workflows.predicting import Session, all_unasked, as_answer, batches_by_media, no_question

# A column of the input with one of these names gets `input_` before it.
_OWN_NAMES = set(map(plain_name, ("row", *ASKED, *RESULT, "error", "objects")))
MEDIA_TRIED = 20


@dataclass(frozen=True)
class Labelled:
    rows: int
    failed: int


def label(session: Session, paths: Sequence[str], output: str | None, prompt: str | None) -> Labelled:
    target = str(Path(output).expanduser().resolve()) if output else None
    request, reading = session.request({}), _read(session, paths, prompt, target)
    _require_sound(session, reading, prompt)
    errors: dict[tuple[str | None, int | None], list[Finding]] = defaultdict(list)
    for finding in reading.findings:
        errors[finding.file, finding.row] += [finding] * (finding.severity == "error")
    files = {file: place for place, file in enumerate(dict.fromkeys(each.file for each in reading.samples))}
    rows: list[Sample | RawRow] = [*reading.samples, *reading.rejected]
    rows.sort(key=lambda row: (files.get(row.file, len(files)), row.file, row.row))
    if inner := [file for file in files if file not in paths]:
        say(f"The rows are those of {inner[0]}{f' and {len(inner) - 1:,} more files' * (len(inner) > 1)}.")
    if target in {str(Path(file).resolve()) for file in files}:
        message = f"--output_file {output} is one of the files that are read."
        raise InputError(Finding("conflicting-settings", message, "Name another file."))

    blanks: Line = {"reasoning_content": ""} if session.settings.chat_template_kwargs.get(THINKING) else {}
    blanks |= {"objects": None} if request.reads_boxes else {}
    file = AnswerFile(output, [_line(row, session.settings.system_prompt) | blanks for row in rows])
    failures: list[Finding] = []
    with file.opened(_digest(session, request)):
        if done := len(rows) - len(file.pending):
            say(f"{done:,} of the {len(rows):,} rows are already answered in {output}.")
        with progress("Answering", len(file.pending)) as advance:
            for batch in batches_by_media({place: rows[place] for place in file.pending}, request.batch_size):
                samples = [row for row in batch.values() if isinstance(row, Sample)]
                answers, results = iter(session.answers(samples, request) if samples else ()), {}
                for place, row in batch.items():
                    result = (
                        next(answers) if isinstance(row, Sample) else InputError(*errors[row.file, row.row])
                    )
                    if isinstance(result, InputError):
                        failures += [
                            row.finding(each.code, each.message, each.fix) for each in result.findings
                        ]
                    results[place] = _result(as_answer(result))
                file.add(results)
                advance(len(batch))
    return _sum_up(file.lines, failures, request)


def _sum_up(lines: Sequence[Line], failures: Sequence[Finding], request: Request) -> Labelled:
    if cut := sum(line["finish_reason"] == "length" for line in lines):
        notice(
            f'{cut:,} of {len(lines):,} answers were cut, and have the finish_reason "length". To have them '
            f"whole, delete their lines and run again with max_new_tokens above {request.max_new_tokens}."
        )
    if failed := len({(each.file, each.row) for each in failures}):
        console.print(findings_text(failures))
        notice(
            f"{failed:,} of {len(lines):,} rows have no answer. Once they are mended, run the same command again."
        )
    return Labelled(len(lines), failed)


def _read(session: Session, paths: Sequence[str], prompt: str | None, target: str | None) -> Reading[Sample]:
    """The run's media folders, columns and question_template serve where they fit these rows."""
    settings, given = session.settings, session.overrides
    folders = {name: None for name in ("image_folder", "video_folder") if name not in given}
    columns = {
        name: each for name, each in settings.columns.items() if plain_name(name) not in SYNONYMS["answer"]
    }
    own = {"question_template": None} if prompt is not None and "question_template" not in given else {}
    layouts: list[dict[str, Any]] = (
        [own] if "columns" in given else [own | {"columns": columns}, own | {"columns": {}}]
    )
    readings, tried = [], []
    for layout, place in product(layouts, (folders, {})):
        if (changed := settings.model_copy(update=layout | place)) in tried:
            continue
        tried.append(changed)
        question = (session.question or "") if prompt is None else prompt
        reading = read_prompts(changed, paths, default_question=question, all_splits=True, output_file=target)
        readings.append(reading)
        media = [source for sample in reading.samples[:MEDIA_TRIED] for source in sample.media]
        is_found = not media or any(
            each.content or each.url or Path(each.location).exists() for each in media
        )
        if reading.samples and is_found and not _file_errors(reading):
            return reading
    return next((each for each in readings if each.samples and not _file_errors(each)), readings[0])


def _file_errors(reading: Reading[Sample]) -> list[Finding]:
    return [each for each in reading.findings if each.severity == "error" and not each.row]


def _require_sound(session: Session, reading: Reading[Sample], prompt: str | None) -> None:
    if _file_errors(reading) or not reading.samples:
        raise InputError(*reading.findings)
    if prompt is None and session.question is None and all_unasked(reading.samples):
        raise no_question()
    if warnings := [each for each in reading.findings if each.severity != "error"]:
        console.print(findings_text(warnings))
    words = "".join((prompt or "").replace("<image>", "").replace("<video>", "").split())
    if own := sum(words not in "".join(sample.question.split()) for sample in reading.samples):
        notice(f"{own:,} rows have a question of their own. --prompt is for those that have none.")


def _line(row: Sample | RawRow, system_prompt: str | None) -> Line:
    """In a layout that `train` reads."""
    line: Line = {"row": row.row, "images": [], "videos": [], "question": ""} | dict.fromkeys(RESULT)
    if not isinstance(row, Sample):
        raw = row.value if isinstance(row.value, dict) else {}
        media = (*SYNONYMS["image"], *SYNONYMS["video"], *SYNONYMS["file"])
        plain = {key: value for key, value in raw.items() if isinstance(value, str | int | float)}
        return line | _others({f"input_{k}" if plain_name(k) in media else k: v for k, v in plain.items()})
    record = to_record(row, "messages")
    *earlier, last = record["messages"]
    line |= {
        "images": record.get("images", []),
        "videos": record.get("videos", []),
        "question": last["content"],
    }
    if earlier and earlier[0]["role"] == "system" and (system := earlier.pop(0)["content"]) != system_prompt:
        line["system"] = system
    if earlier:
        texts = [message["content"] for message in earlier]
        line["history"] = [texts[place : place + 2] for place in range(0, len(texts), 2)]
    elif row.question != row.turns[-1].text:
        line["question"] = row.question
    return line | _others(row.fields)


def _others(fields: Mapping[str, Any]) -> Line:
    return {
        f"input_{name}" if plain_name(name) in _OWN_NAMES else str(name): (
            None if isinstance(value, float) and not math.isfinite(value) else value
        )
        for name, value in fields.items()
    }


def _result(answer: Answer) -> Line:
    confidence = None if answer.confidence is None else float(f"{answer.confidence:.4g}")
    result = {"answer": str(answer), "finish_reason": answer.finish_reason, "confidence": confidence}
    others = {"reasoning_content": answer.reasoning_content, "objects": answer.objects, "error": answer.error}
    return result | {name: value for name, value in others.items() if value}


def _digest(session: Session, request: Request) -> str:
    """Of what decides the answers. A job may go on with another device, dtype, batch size or limit."""
    base = Base.of(session.settings)
    carried = {name: value for name, value in Record.of(session.settings).settings.items() if name != "dtype"}
    sampling = asdict(request) | {"max_new_tokens": None, "batch_size": None}
    sampling["json_schema"] = request.json_schema and grammar_of(request.json_schema)
    facts = [base.fingerprint, base.adapter_fingerprint, carried, sampling]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())
