"""The rows of a CSV or TSV file, as spreadsheets save it."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from vlmtune.data.names import plain_name
from vlmtune.data.problems import MAX_ROW_SIZE, RowError, brief, row_too_large
from vlmtune.findings import Finding, InputError

_DELIMITERS = (",", "\t", ";", "|")
_ROWS_SEARCHED_FOR_HEADER = 30
_SEARCHED_CHARACTERS = 1 << 18
_PADDING = " \t\xa0\ufeff\x1a"


@dataclass(frozen=True, slots=True)
class Header:
    names: list[str]
    delimiter: str
    known: int  # how many of the names mean something to us
    end: int


class _Lines:
    """Lines from a position that can be set back, which the csv module cannot do."""

    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        start = self.position
        if start >= len(self.text):
            raise StopIteration
        self.position = self.text.find("\n", start) + 1 or len(self.text)
        if self.position - start > MAX_ROW_SIZE:
            raise row_too_large()
        return self.text[start : self.position]


def find_header(text: str, known_names: Collection[str]) -> Header | None:
    """The early line with the most known names. Without such a line, the first that is as wide as most."""
    candidates = []
    for delimiter in _DELIMITERS:
        lines = _Lines(text[:_SEARCHED_CHARACTERS], 0)
        rows = []
        for cells in islice(_cells(lines, delimiter), _ROWS_SEARCHED_FOR_HEADER):
            if isinstance(cells, list) and not cells[0].lower().startswith("sep="):
                names = [cell.lstrip("# ") for cell in cells]
                known = len({plain_name(name) for name in names if len(name) < 100}.intersection(known_names))
                rows.append(Header(names, delimiter, known, lines.position))
        if rows:
            best = max(rows, key=lambda row: row.known)
            if best.known < 2:
                usual = Counter(map(_width, rows)).most_common(1)[0][0]
                best = rows[0] if rows[0].known else next(row for row in rows if _width(row) >= usual)
            candidates.append(best)
    return max(candidates, key=lambda header: (header.known, _width(header)), default=None)


def _width(header: Header) -> int:
    return sum(map(bool, header.names))


def table_rows(text: str, header: Header, file: str) -> Iterator[dict[str, str] | RowError]:
    names = header.names
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        message = f"The header has the column {brief(repeated[0])} twice."
        raise InputError(Finding("duplicate-key", message, "Rename or remove one of them.", file=file))
    # An unnamed column before the last named one is an index or a margin. After it, a cell has spilled over.
    width = max((place + 1 for place, name in enumerate(names) if name), default=0)
    for cells in _cells(_Lines(text, header.end), header.delimiter):
        if isinstance(cells, RowError):
            yield cells
        elif len(cells) > width and any(cells[width:]):
            message = (
                f"The row has more cells than the header's {width}: {brief(cells[width:])} is left over."
            )
            yield RowError(
                "bad-csv", message, f"Put a cell that holds {header.delimiter!r} in double quotes."
            )
        elif cells != names:  # joined files repeat their header
            row = dict(zip(names, cells + [""] * (width - len(cells)), strict=False))
            row.pop("", None)
            yield row


def _cells(lines: _Lines, delimiter: str) -> Iterator[list[str] | RowError]:
    """The rows that are not blank. After a broken one, reading goes on at the next line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    padded_quote = re.compile(rf'" +(?={re.escape(delimiter)}|$)')
    while True:
        start = lines.position
        try:
            cells = next(reader)
        except StopIteration:
            return
        except RowError as error:
            yield error
            continue
        except csv.Error:
            lines.position = start
            line = next(lines).rstrip("\n")
            try:
                cells = next(csv.reader([padded_quote.sub('"', line)], reader.dialect))
            except csv.Error:
                if delimiter != "\t":
                    message = f"A quoted cell is not closed where it should be, in {brief(line)}."
                    yield RowError(
                        "bad-csv", message, 'Close the quote, and write a quote inside a cell as "".'
                    )
                    continue
                cells = line.split("\t")  # most TSV files quote nothing
        cells = [cell if "\n" in cell else cell.strip(_PADDING) for cell in cells]
        if any(cells):
            yield cells
