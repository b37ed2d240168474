"""Input past a limit is refused, in a process whose memory is capped."""

import gzip
import json
import struct
import subprocess
import sys
import zlib

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.reading.rows import codes, dialogue, json_text, read

GOOD = json_text(dialogue("Q", "A"), None)

CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from vlmtune.data.options import ReadOptions
from vlmtune.data.layouts.reader import DialogueReader
from vlmtune.data.reading import RowReader
from vlmtune.media.probe import FrameSampling, probe

for path in sys.argv[1:]:
    reading = RowReader(ReadOptions(), DialogueReader).read([path])
    media = probe([image for sample in reading.samples for image in sample.images], FrameSampling())
    print(json.dumps([[problem.code, problem.message] for problem in [*reading.findings, *media.values()]]))
"""


def png_that_claims(side):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(1000)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.filterwarnings("ignore")
def test_bombs_are_refused_by_their_limit_not_by_running_out_of_memory(tmp_path):
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b" " * (8 << 20)) * 1000)
    (tmp_path / "long.jsonl").write_text(f'{GOOD}\n{{"question": "{"x" * (65 << 20)}"}}\n{GOOD}\n')
    with (tmp_path / "sparse.json").open("wb") as file:
        file.write(b"[" + b" " * 5000)
        file.truncate(9 << 30)
    repeated = pa.DictionaryArray.from_arrays([0] * 100, ["x" * (20 << 20)])
    parquet.write_table(
        pa.table({"text": repeated}),
        tmp_path / "bomb.parquet",
        compression="zstd",
        store_schema=False,
        dictionary_pagesize_limit=1 << 30,
        write_statistics=False,
    )
    for side in (13_000, 60_000):
        (tmp_path / f"{side}.png").write_bytes(png_that_claims(side))
        (tmp_path / f"{side}.csv").write_text(f"image,answer\n{side}.png,A\n")
    limits = {
        "bomb.jsonl.gz": ("file-too-large", "200 times"),
        "long.jsonl": ("row-too-large", "64 MiB"),
        "sparse.json": ("file-too-large", "8 GiB"),
        "bomb.parquet": ("file-too-large", "200 times"),
        "13000.csv": ("media-too-large", "150,000,000 pixels"),
        "60000.csv": ("media-too-large", "150,000,000 pixels"),
    }
    run = subprocess.run(
        [sys.executable, "-c", CAPPED, *limits], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert run.stderr == ""
    for (code, limit), line in zip(limits.values(), run.stdout.splitlines(), strict=True):
        found, message = json.loads(line)[-1]
        assert (found, limit in message) == (code, True), message


def test_no_row_of_a_file_past_the_limit_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmtune.data.problems.EXPANSION_ALLOWANCE", 1 << 20)
    rows = pa.table({"question": ["Q"] * 300, "answer": ["x" * 5000] * 300})
    parquet.write_table(rows, tmp_path / "rows.parquet", compression="zstd")
    reading = read(tmp_path / "rows.parquet")
    assert (codes(reading), reading.samples, reading.rows) == ([(None, "file-too-large")], [], 0)


LINES, LIST, WRAPPED = "{0}\n{1}\n{0}\n", "[\n {0},\n {1},\n {0}\n]", '{{"data": [{0}, {1}, {0}]}}'


@pytest.mark.parametrize("frame", [LINES, LIST, WRAPPED, "question,answer\nQ,A\nQ,{2}\nQ,A\n"])
def test_a_large_row_costs_only_itself(tmp_path, monkeypatch, frame):
    for module in ("formats.json_rows", "json_values", "formats.table_rows"):
        monkeypatch.setattr(f"vlmtune.data.{module}.MAX_ROW_SIZE", 500)
    large = json_text(dialogue("Q", "x" * 500), None)
    reading = read(tmp_path / "rows", frame.format(GOOD, large, "x" * 500))
    assert (codes(reading), len(reading.samples)) == ([(2, "row-too-large")], 2)


@pytest.mark.parametrize("frame", [LIST, WRAPPED])
def test_nesting_past_what_can_be_parsed_ends_a_list(tmp_path, frame):
    last = read(tmp_path / "rows.json", frame.format(GOOD, "[" * 200_000 + "]" * 200_000)).findings[-1]
    assert (last.code, "100 deep" in last.message) == ("broken-file", True)


@pytest.mark.parametrize(("frame", "depth"), [(LINES, 100), (LIST, 100), (WRAPPED, 100), (LINES, 200_000)])
def test_deep_nesting_costs_only_its_row(tmp_path, frame, depth):
    deep = '{"extra": ' + "[" * depth + "]" * depth + "}"
    reading = read(tmp_path / "rows.json", frame.format(GOOD, deep))
    assert (codes(reading), len(reading.samples)) == ([(2, "row-too-deep")], 2)


def test_a_deep_first_line_is_not_taken_for_a_wrapper(tmp_path):
    reading = read(tmp_path / "rows.jsonl", '{"extra": ' + "[" * 5000 + "]" * 5000 + f"}}\n{GOOD}\n")
    assert (codes(reading), len(reading.samples)) == ([(1, "row-too-deep")], 1)


def test_a_wide_row_is_not_a_deep_one(tmp_path):
    assert codes(read(tmp_path / "rows.jsonl", [dialogue("[" * 500, "A", id=[[1]] * 500)])) == []


def test_a_file_of_nothing_but_errors_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmtune.data.reading.MAX_BAD_ROWS", 10)
    reading = read(tmp_path / "rows.jsonl", "{}\n" * 100)
    assert (codes(reading)[-1], reading.rows) == ((None, "too-many-errors"), 11)
