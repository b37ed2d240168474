"""From paths to samples, with every problem found in one pass."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from vlmtune.data.columns import chosen_columns, no_such_column
from vlmtune.data.formats.documents import Unwrap
from vlmtune.data.hub import HubMedia
from vlmtune.data.layouts.reader import DialogueReader
from vlmtune.data.media_fields import is_blank
from vlmtune.data.names import plain_name
from vlmtune.data.options import ReadOptions
from vlmtune.data.problems import RowError, Warn
from vlmtune.data.records import Record, records_of
from vlmtune.data.sample import Row, Sample
from vlmtune.data.sources import Source, sources_of
from vlmtune.findings import Finding, InputError

MAX_BAD_ROWS = 100_000

RowType = TypeVar("RowType", bound=Row)
_Read = TypeVar("_Read", bound=Row, covariant=True)


@dataclass(slots=True)
class Reading(Generic[RowType]):
    """`samples` has the rows without errors, and `rejected` the others. `rows` counts both."""

    samples: list[RowType] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    rows: int = 0
    rejected: list[Record] = field(default_factory=list)


class FileReader(Protocol[_Read]):
    """Makes samples of one file's records, in one task's layouts."""

    def samples(self, record: Record, report: Warn) -> Sequence[_Read]:
        """Raises RowError, or gives none after it has passed several errors to `report`."""

    def file_findings(self, file: str) -> list[Finding]:
        """What is known only after the last record."""

    def unmatched(self) -> dict[str, str]:
        """The columns that no row has had, each with the setting that names it."""


class FileStream(Generic[RowType]):
    """Each record of a source with its samples. A problem with the whole file raises InputError."""

    def __init__(
        self, source: Source, reader: FileReader[RowType], unwrap: Unwrap | None, report: Warn
    ) -> None:
        self.source, self.reader, self.unwrap, self.report = source, reader, unwrap, report
        self._reported: set[tuple[str, int | None, str]] = set()

    def __iter__(self) -> Iterator[tuple[Record, Sequence[RowType]]]:
        source, bad_rows = self.source, 0
        media = HubMedia(source.hub_name, source.options.streaming) if source.hub_name else None
        for record in records_of(source, self.report, self.unwrap):
            samples = self._samples(record)
            if media:
                media.fetch(each for sample in samples for each in sample.media)
            yield record, samples
            if not samples and (bad_rows := bad_rows + 1) > max(MAX_BAD_ROWS, record.row // 2):
                message = f"Reading stopped at row {record.row}, because most rows so far have errors."
                raise InputError(Finding("too-many-errors", message, "Mend those first.", file=source.file))
        self.report_file()

    def report_file(self) -> None:
        """What the records so far have shown of the whole file, unless it has been reported."""
        for finding in self.reader.file_findings(self.source.file):
            if (key := (finding.code, finding.row, finding.message)) not in self._reported:
                self._reported.add(key)
                self.report(finding)

    def _samples(self, record: Record) -> Sequence[RowType]:
        if record.problem:
            self.report(record.problem)
            return ()
        options = self.source.options
        try:
            group = (
                _group(record.value, options.eval_group_by)
                if options.eval_group_by and not options.held_out
                else ""
            )
            samples = self.reader.samples(record, self.report)
        except RowError as error:
            self.report(error.at(record.file, record.row))
            return ()
        return [replace(sample, group=group) for sample in samples] if group else samples


def _group(row: Any, column: str) -> str:
    """Empty for a row that belongs to no group."""
    for key in (keys := list(row) if isinstance(row, dict) else []):
        if plain_name(key) == plain_name(column):
            return "" if is_blank(row[key]) else str(row[key]).strip()
    raise no_such_column(column, keys)


@dataclass(frozen=True)
class RowReader(Generic[RowType]):
    """`reader_for` takes the folder at which a file's relative paths start, and the file's options."""

    options: ReadOptions
    reader_for: Callable[[str, ReadOptions], FileReader[RowType]]
    unwrap: Unwrap | None = None

    def sources(self, paths: Sequence[str], report: Warn, weights: Sequence[float] = ()) -> list[Source]:
        sources: list[Source] = []
        with reported(report):
            chosen_columns(self.options.columns)
            for path, weight in zip(paths, weights or [1] * len(paths), strict=True):
                with reported(report):
                    found = sources_of(path, self.options, report)
                    sources += [
                        replace(each, weight=each.weight * weight, path=each.path or path)
                        for each in found
                        if each.weight * weight
                    ]
        return sources

    def stream(self, source: Source, report: Warn) -> "FileStream[RowType]":
        return FileStream(source, self.reader_for(source.folder, source.options), self.unwrap, report)

    def read(self, paths: Sequence[str]) -> Reading[RowType]:
        """All rows at once, in memory."""
        findings: list[Finding] = []
        reading = self.read_sources(self.sources(paths, findings.append))
        return replace(reading, findings=findings + reading.findings)

    def read_sources(self, sources: Sequence[Source]) -> Reading[RowType]:
        reading: Reading[RowType] = Reading()
        unmatched: list[dict[str, str]] = []
        with collector_paused():
            for source in sources:
                own: Reading[RowType] = Reading()
                with reported(own.findings.append):
                    for record, samples in (stream := self.stream(source, own.findings.append)):
                        own.rows += 1
                        own.samples += samples
                        own.rejected += [record] if not samples and self.options.prompts_only else []
                    unmatched.append(stream.reader.unmatched())
                # Checking the rows that came before the limit could take all of the memory.
                if own.findings and own.findings[-1].code == "file-too-large":
                    own = Reading(findings=own.findings[-1:])
                reading.samples += own.samples
                reading.findings += own.findings
                reading.rejected += own.rejected
                reading.rows += own.rows
        reading.findings += unknown_columns(unmatched, self.options)
        return reading


def unknown_columns(unmatched: Sequence[dict[str, str]], options: ReadOptions) -> list[Finding]:
    """A name that matches nothing in any file is a mistake. Held-out rows need not have what is ignored."""
    return [
        Finding(
            "unknown-column",
            f"{setting} names {column!r}, but no row has that column.",
            "Correct the setting.",
        )
        for column, setting in (unmatched[0] if unmatched else {}).items()
        if all(column in each for each in unmatched)
        and not (setting == "ignore_columns" and (options.held_out or options.prompts_only))
    ]


def prompts_of(rows: Iterable[Any], options: ReadOptions, name: str = "rows") -> Reading[Sample]:
    """Rows in memory, as samples that end with the user's turn. Paths start at the current folder."""
    options, values = replace(options, prompts_only=True, all_splits=True), [(row, None) for row in rows]
    source = Source(name, str(Path.cwd()), options, lambda *_: iter(values), None, 0)
    return RowReader(options, DialogueReader).read_sources([source])


@contextmanager
def reported(report: Warn) -> Iterator[None]:
    """A problem with one file does not keep the others from being read."""
    try:
        yield
    except InputError as error:
        for finding in error.findings:
            report(finding)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Samples hold no cycles, and searching a growing heap for some would take longer than reading does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
