"""On any input the readers give rows or findings, and what is exported reads back the same."""

import gzip
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.reading.rows import ROWS, json_lines, json_text, read, read_texts, records, table
from vlmtune.data.export import to_record
from vlmtune.data.options import ReadOptions
from vlmtune.data.sample import Sample, Turn
from vlmtune.media.sources import EMBEDDED, ImageSource, VideoSource


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def assert_accounted_for(path, content):
    for reading in (read(path, content), read_texts([str(path)], ReadOptions())):
        bad = {finding.row for finding in reading.findings if finding.severity == "error"}
        good = [sample.row for sample in reading.samples]
        assert good or bad
        assert sorted([*good, *bad - {None}]) == list(range(1, reading.rows + 1))
        assert all(str(finding).encode() for finding in reading.findings)


def parquet_bytes():
    content = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(records()), content)
    return content.getvalue()


NAMES = st.sampled_from(["a.json", "a.jsonl", "a.csv", "a.tsv", "a.txt", "a.parquet"])
TEXTS = [json_text(records()), json_text({"data": records()}), json_lines(records()), table()]
FILES = [
    *map(str.encode, TEXTS),
    TEXTS[3].encode("utf-16"),
    gzip.compress(TEXTS[2].encode(), mtime=0),
    parquet_bytes(),
]
SCRAPS = st.sampled_from(
    [*(bytes([byte]) for byte in b"{}[],:\"'\\\n\r\t;#/\0\xff "), b"", b"null", b"/*", b'{"a":']
)


@settings(max_examples=200)
@given(NAMES, st.binary(max_size=60) | st.lists(SCRAPS, max_size=20).map(b"".join))
def test_any_bytes(folder, name, content):
    assert_accounted_for(folder / name, content)


@settings(max_examples=200)
@given(
    NAMES,
    st.sampled_from(FILES),
    st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 9), SCRAPS), max_size=4),
)
def test_any_damage(folder, name, content, edits):
    for place, length, scrap in edits:
        place %= len(content)
        content = content[:place] + scrap + content[place + length :]
    assert_accounted_for(folder / name, content)


KEYS = (
    "messages conversations role content from value type text image images video file_name frames bytes url"
)
OTHERS = "start end question answer prompt input history user system <image> a.jpg data:, [1] {} ../\0"
WORDS = st.sampled_from(f"{KEYS} {OTHERS}".split())
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=100)
@given(WORDS, VALUES)
def test_any_value_in_any_place(folder, key, value):
    row = records()[0]
    first, second = row["conversations"]
    rows = [
        value,
        {**row, key: value},
        {"video": "a.mp4", "question": ROWS[0][1], "answer": "A", key: value},
        {"conversations": [{**first, key: value}, second]},
        {"conversations": [{**first, "value": [{"type": "video", key: value}, value]}, second]},
    ]
    assert_accounted_for(folder / "a.jsonl", rows)


PLAIN_TEXT = st.lists(st.sampled_from(["a", "é", " ", "\n", "\u2028", "<", '"']), max_size=4).map("".join)
IMAGES = st.sampled_from(
    [ImageSource("/a b/é.jpg"), ImageSource("/a.jpg,b.jpg"), ImageSource(EMBEDDED, b"\x89PNG")]
)
VIDEOS = st.sampled_from(
    [
        VideoSource("/a.mp4"),
        VideoSource("/a.png"),
        VideoSource("/a.mp4", start=1.5, end=2.0),
        VideoSource(EMBEDDED, content=b"GIF89a"),
        VideoSource("/1.jpg", (ImageSource("/1.jpg"), ImageSource("/2.jpg")), fps=2.0),
    ]
)


@st.composite
def samples(draw, file):
    turns = [Turn("system", "S")] * draw(st.integers(0, 1))
    for _ in range(draw(st.integers(1, 2))):
        pieces = draw(st.lists(PLAIN_TEXT | st.sampled_from(["<image>", "<video>"]), max_size=5))
        pieces.insert(draw(st.integers(0, 5)), "Q")
        turns += [Turn("user", "".join(pieces)), Turn("assistant", draw(PLAIN_TEXT) + "A")]
    text = "".join(turn.text for turn in turns)
    images = tuple(draw(IMAGES) for _ in range(text.count("<image>")))
    return Sample(file, 1, tuple(turns), images, tuple(draw(VIDEOS) for _ in range(text.count("<video>"))))


@settings(max_examples=100)
@given(st.data(), st.sampled_from(["messages", "llava"]))
def test_an_exported_sample_reads_back_the_same(folder, data, layout):
    path = folder / "exported.jsonl"
    sample = data.draw(samples(str(path)))
    reading = read(path, json.dumps(to_record(sample, layout), ensure_ascii=False))
    assert (reading.samples, reading.findings) == ([sample], [])
