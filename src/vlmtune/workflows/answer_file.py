"""The file that `predict` writes. It grows with each batch, and an interrupted job goes on from it."""

import csv
import io
import json
import os
import shutil
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmtune.data.spreadsheet_text import guarded, unguarded
from vlmtune.findings import Finding, InputError, RunError, printable

Line = dict[str, Any]

RESULT = ("answer", "finish_reason", "confidence")
# What was asked. A row is known by these, so rows may be added to the input or moved.
ASKED = ("images", "videos", "system", "history", "question")
DELIMITERS = {".csv": ",", ".tsv": "\t"}
OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip")
ANOTHER_FILE = "Name another file with --output_file, or delete this one to start again."


def json_line(line: Mapping[str, Any]) -> str:
    """Readable where that is safe, and escaped where a character could command a terminal or end a line."""
    text = json.dumps(line, ensure_ascii=False, default=str)
    is_safe = printable(text) == text and len(text.splitlines()) == 1
    return (text if is_safe else json.dumps(line, default=str)) + "\n"


def _cell(name: str, value: Any) -> str:
    if name in ("images", "videos") and isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _asked(line: Line) -> tuple[str, ...]:
    return tuple(_cell(name, line.get(name)) for name in ASKED)


class AnswerFile:
    """`lines` has one for each row of the input, and `pending` the places of those with no answer yet."""

    def __init__(self, path: str | None, lines: list[Line]) -> None:
        """Without a path, the lines go to standard output."""
        self.path = Path(path).expanduser() if path and path != "-" else None
        self.lines, self.pending = lines, list(range(len(lines)))
        suffix = self.path.suffix.lower() if self.path else ""
        if suffix in OTHER_FORMATS:
            message, fix = f"predict does not write {suffix} files.", "End the name in .jsonl or .csv."
            raise InputError(Finding("bad-setting", message, fix, file=path))
        self.delimiter = DELIMITERS.get(suffix)
        self.columns = self._columns()
        # The places of the lines in the file, in its order.
        self.written: list[int] = []
        self.is_stream = not self.path or self.path.is_char_device() or self.path.is_fifo()

    def _columns(self) -> list[str]:
        return list(dict.fromkeys([*(name for line in self.lines for name in line), "error"]))

    @contextmanager
    def opened(self, model: str) -> Iterator[None]:
        """`model` is a digest of all that decides the answers, so that two models' are never mixed."""
        if not self.path or self.is_stream:
            self._append(self._header())
            yield
            return
        path = self.path.resolve()
        source, lock = path.with_name(f".{path.name}.model"), FileLock(path.with_name(f".{path.name}.lock"))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            message = f"Another predict is writing to {self.path}."
            raise InputError(Finding("folder-in-use", message, "Stop it, or name another file.")) from None
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            try:
                self._take_over(path.read_bytes() if path.exists() else b"")
                if self.written and source.exists() and source.read_bytes() != model.encode():
                    raise self._refusal("It holds the answers of another model, or of other settings.")
                if self.pending:
                    source.write_bytes(model.encode())
                    self._rewrite(path)
            except OSError as error:
                raise self._unwritable(error) from None
            yield
            if self.pending and self.written != sorted(self.written):
                with suppress(OSError):  # every answer is there, if not in its place
                    self._rewrite(path)
        finally:
            lock.release()

    def add(self, results: Mapping[int, Line]) -> None:
        for place, result in results.items():
            self.lines[place] |= result
        places = list(results)
        if self.is_stream:  # it cannot be put in order afterwards, so a line waits for those before it
            unwritten = range(len(self.written), len(self.lines))
            places = list(takewhile(lambda place: self.lines[place]["finish_reason"], unwritten))
        self._append("".join(self._text(self.lines[place]) for place in places))
        self.written += places

    def _append(self, text: str) -> None:
        if not self.path:
            sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
            sys.stdout.flush()
            return
        try:
            with self.path.open("ab") as file:
                file.write(text.encode(errors="backslashreplace"))
        except OSError as error:
            message = f"{self.path} cannot be written: {error.strerror}. The same command goes on from there."
            raise RunError(message) from None

    def _rewrite(self, path: Path) -> None:
        self.written.sort()
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if path.exists():
                    shutil.copymode(path, partial)
                file.write(self._header())
                file.writelines(self._text(self.lines[place]) for place in self.written)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _header(self) -> str:
        # Without the byte order mark, Excel does not take the file for UTF-8.
        return "\ufeff" + self._text({name: name for name in self.columns}) if self.delimiter else ""

    def _text(self, line: Line) -> str:
        if not self.delimiter:
            return json_line(line)
        text = io.StringIO()
        cells = (guarded(_cell(name, line.get(name))) for name in self.columns)
        csv.writer(text, delimiter=self.delimiter).writerow(cells)
        return text.getvalue()

    def _take_over(self, content: bytes) -> None:
        """Keep the answers that are there, with any corrections. A row that failed is tried again."""
        found = list(self._parsed(content))
        if not all({"question", *RESULT} <= line.keys() for line in found):
            raise self._refusal("It is not as predict writes its answers.")
        found = [line for line in found if line["finish_reason"] != "error" or line["answer"]]
        for key_of in (lambda line: (str(line.get("row")), *_asked(line)), _asked):
            places: dict[tuple[str, ...], deque[int]] = defaultdict(deque)
            for place in self.pending if found else ():
                places[key_of(self.lines[place])].append(place)
            unmatched = []
            for line in found:
                if free := places[key_of(line)]:
                    self.written.append(place := free.popleft())
                    self.lines[place] |= line | {"row": self.lines[place]["row"]}
                else:
                    unmatched.append(line)
            found, self.pending = unmatched, sorted(set(self.pending) - set(self.written))
        if found:
            row = str(found[0].get("row"))[:20]
            raise self._refusal(f"It holds answers to other questions than these, such as its row {row}.")
        self.columns = self._columns()

    def _parsed(self, content: bytes) -> Iterator[Line]:
        """Without a last line that an interruption cut short."""
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            if error.reason != "unexpected end of data":
                raise self._refusal("It is not in UTF-8, as predict writes its answers.") from None
            text = content.decode("utf-8-sig", errors="ignore")
        return self._table_lines(text, self.delimiter) if self.delimiter else self._json_lines(text)

    def _json_lines(self, text: str) -> Iterator[Line]:
        texts = text.split("\n")
        for number, each in enumerate(texts, 1):
            try:
                line = json.loads(each)
            except (ValueError, RecursionError):
                line = None
            is_torn = number == len(texts) and '{"row": '.startswith(each[:8])
            if isinstance(line, dict):
                yield line
            elif each.strip() and not is_torn:
                raise self._refusal(f"Its line {number} is not as predict writes its answers.")

    def _table_lines(self, text: str, delimiter: str) -> Iterator[Line]:
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        rows: list[list[str]] = []
        try:
            rows.extend(list(map(unguarded, cells)) for cells in reader if any(cells))
        except csv.Error as error:
            # An unclosed quote in a line of ours can only be in the last. In an edited file it hides lines.
            rest = text.split("\r\n")[len(rows) + 1 :]
            if "unexpected end" not in str(error) or not rows or any(each[:1].isdigit() for each in rest):
                raise self._refusal(f"Its line {reader.line_num} is not as predict writes it.") from None
        else:
            if len(rows) > 1 and len(rows[-1]) < len(rows[0]) and not text.endswith("\n"):
                rows.pop()
        if rows and (not set(RESULT) <= set(rows[0]) or any(len(row) != len(rows[0]) for row in rows)):
            raise self._refusal("It does not have the columns that predict writes.")
        return (dict(zip(rows[0], cells, strict=True)) for cells in rows[1:])

    def _refusal(self, message: str) -> InputError:
        return InputError(Finding("output-in-use", message, ANOTHER_FILE, file=str(self.path)))

    def _unwritable(self, error: OSError) -> InputError:
        message = f"{self.path} cannot be written: {error.strerror}."
        return InputError(Finding("folder-unwritable", message, "Name another file with --output_file."))
