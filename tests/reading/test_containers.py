import gzip
import io
import json
import subprocess
import sys
import tarfile
import zipfile
from functools import partial

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from tests.reading.rows import (
    ROWS,
    codes,
    expected,
    json_lines,
    llava,
    plain,
    read,
    read_samples,
    records,
    table,
    understood,
)
from vlmtune.data.hub import hub_files
from vlmtune.data.locating import is_hub_name
from vlmtune.data.options import ReadOptions
from vlmtune.data.records import records_of
from vlmtune.data.sources import sources_of
from vlmtune.media.files import open_bytes


@pytest.mark.parametrize("layout", [llava, plain])
@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_parquet_and_arrow(tmp_path, layout, write):
    write(pa.Table.from_pylist(records(layout)), tmp_path / "rows")
    assert understood(read(tmp_path / "rows")) == expected(tmp_path)
    assert understood(
        read(tmp_path / "rows.gz", gzip.compress((tmp_path / "rows").read_bytes()))
    ) == expected(tmp_path)


@pytest.mark.parametrize(
    "image", [b"pixels", {"bytes": b"pixels", "path": "a.png"}, [{"bytes": b"pixels", "path": None}]]
)
def test_embedded_images_are_kept_once(tmp_path, image):
    parquet.write_table(pa.Table.from_pylist([plain(image, "Q", 7)] * 2), tmp_path / "rows.parquet")
    first, second = read(tmp_path / "rows.parquet").samples
    assert (first.images[0].content, first.turns[1].text) == (b"pixels", "7")
    assert first.images[0].content is second.images[0].content


def test_several_files_keep_their_own_rows_and_folders(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "a.csv").write_text(table(ROWS[:2]))
    (tmp_path / "b/b.jsonl").write_text(json_lines(records()[:1]))
    paths = [str(tmp_path / name) for name in ("a.csv", "A.cvs", "b/*.jsonl")]
    reading = read_samples(paths, ReadOptions())
    assert [(sample.file, sample.row) for sample in reading.samples] == [
        (paths[0], 1),
        (paths[0], 2),
        (str(tmp_path / "b/b.jsonl"), 1),
    ]
    assert reading.samples[2].images[0].location == str(tmp_path / "b/pics/a.jpg")
    assert codes(reading) == [(None, "data-missing")]
    assert paths[0] in reading.findings[0].fix


def test_records_are_raw(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"Boxes": [[1, 2.50]]}\n{oops\n')
    good, bad = records_of(*sources_of(str(tmp_path / "a.jsonl"), ReadOptions(), print), print)
    assert (good.value, good.problem) == ({"Boxes": [[1, 2.5]]}, None)
    assert (bad.problem.code, bad.problem.row) == ("bad-json", 2)


@pytest.mark.parametrize("pattern", ["{}/metadata.csv", "data/{}-00000-of-00001.csv", "{}.csv"])
def test_a_folder_never_mixes_its_splits(tmp_path, pattern):
    for split in ("train", "test"):
        path = tmp_path / pattern.format(split)
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"file_name,text\na.jpg,{split}\n")
    (tmp_path / "README.txt").write_text("Hello")
    assert [sample.turns[1].text for sample in read(tmp_path).samples] == ["train"]
    (sample,) = read(tmp_path, dataset_split="test").samples
    assert (sample.turns[1].text, sample.images[0].location) == ("test", str(path.parent / "a.jpg"))
    assert codes(read(tmp_path, dataset_split="validation")) == [(None, "which-split")]


def test_only_a_name_that_cannot_be_a_local_path_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["owner/name", "owner/name:subset", "data/trian", "dta/train.json", "train", "./a/b", "a/b/c"]
    assert [name for name in names if is_hub_name(name)] == names[:2]


@pytest.fixture
def labelled_pictures():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = {"image": [{"bytes": b"one", "path": None}, {"bytes": b"two", "path": None}], "label": [1, 0]}
    return datasets, datasets.Dataset.from_dict(rows, features)


def pictures_and_labels(reading):
    return [(sample.images[0].content, sample.turns[1].text) for sample in reading.samples]


def test_a_saved_hugging_face_data_set(tmp_path, labelled_pictures):
    datasets, dataset = labelled_pictures
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path)
    assert pictures_and_labels(read(tmp_path)) == [(b"one", "dog"), (b"two", "cat")]
    assert pictures_and_labels(read(tmp_path, dataset_split="test")) == [(b"two", "cat")]
    assert pictures_and_labels(read(tmp_path / "test")) == [(b"two", "cat")]


def test_a_data_set_by_name(labelled_pictures, monkeypatch):
    """The Hub is out of a test's reach, so `load_dataset` is replaced. What it returns is real."""
    datasets, dataset = labelled_pictures
    known = {("owner/pets", "small", "test"): dataset.select([1, 0])}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: known[name, subset, split])
    reading = read_samples(["owner/pets:small", "owner/other"], ReadOptions(dataset_split="test"))
    assert pictures_and_labels(reading) == [(b"two", "cat"), (b"one", "dog")]
    assert codes(reading) == [(None, "dataset-unavailable")]


def test_a_hub_data_set_s_paths_start_at_its_repository(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list([plain("pics/a.png", "Q", "A")])
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: dataset)
    fetched = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **how: fetched.append((name, how)))
    (sample,) = read_samples(["owner/pets:small"], ReadOptions()).samples
    ((name, how),) = fetched
    assert (name, how["repo_type"], how["allow_patterns"]) == ("owner/pets", "dataset", ["*.png"])
    assert sample.images[0].location == str(how["local_dir"] / "pics/a.png")
    (sample,) = read_samples(["owner/pets"], ReadOptions(image_folder=str(tmp_path))).samples
    assert (sample.images[0].location, len(fetched)) == (str(tmp_path / "pics/a.png"), 1)


def test_a_hub_data_set_that_fails_to_build_gives_the_cause(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "train.csv").write_text("question,answer\na,b\nc,d,e,f\n")
    load = partial(datasets.load_dataset, "csv", data_dir=tmp_path, cache_dir=tmp_path / ".built")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: load(split=split))
    (finding,) = read_samples(["owner/pets"], ReadOptions()).findings
    assert "line 3" in finding.message and "Correct the path" not in finding.fix


def test_what_the_datasets_library_stores_is_read_as_it_was_meant(tmp_path):
    datasets = pytest.importorskip("datasets")
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Q"}]},
        {"role": "assistant", "content": "A\ncat"},
    ]
    kinds = {"size": datasets.Value("float32"), "tags": datasets.List(datasets.ClassLabel(names=["x", "y"]))}
    sets = {
        "A\ncat": datasets.Dataset.from_list([{"messages": turns}], on_mixed_types="use_json"),
        '{"size": 0.1, "tags": ["y"]}': datasets.Dataset.from_list(
            [{"size": 0.1, "tags": [1]}], datasets.Features(kinds)
        ),
    }
    for answer, dataset in sets.items():
        options = {"question_template": "Q", "answer_columns": list(kinds)} if "size" in answer else {}
        dataset.to_parquet(tmp_path / "a.parquet")
        dataset.save_to_disk(tmp_path / "saved")
        for name in ("a.parquet", "saved"):
            assert [turn.text for turn in read(tmp_path / name, **options).samples[0].turns] == ["Q", answer]


def test_the_text_files_of_a_hub_data_set_keep_their_spelling(tmp_path, monkeypatch):
    """The library finds the files of a local folder as it does those of a repository."""
    datasets = pytest.importorskip("datasets")
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text(f"question,answer\n{split},007\n")
    build = datasets.load_dataset_builder
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *_: build(str(tmp_path), cache_dir=tmp_path / ".built")
    )
    monkeypatch.setattr("vlmtune.data.hub.hub_files", hub_files)
    (sample,) = read_samples(["owner/codes"], ReadOptions(held_out=True)).samples
    assert (sample.file, [turn.text for turn in sample.turns]) == ("owner/codes", ["test", "007"])


def packed(path, members):
    """A folder, a zip or a tar, by the suffix."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in members.items():
                archive.writestr(name, text)
    elif path.suffix:
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, text in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
    else:
        for name, text in members.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_text(text)
    return path


def labels(reading):
    """Each picture's content with its answer, and the codes of the findings."""
    found = [(open_bytes(each.images[0]).read().decode(), each.turns[-1].text) for each in reading.samples]
    return found + [each.code for each in reading.findings]


FOLDERS = {
    "captions": (
        {"1.jpg": "a", "1.txt": "A\r\n", "2.PNG": "b", "2.txt": "B", "._1.jpg": ""},
        [("a", "A"), ("b", "B")],
    ),
    "captions apart": ({"images/1.jpg": "a", "captions/1.txt": "A"}, [("a", "A")]),
    "a caption missing": ({"1.jpg": "a", "1.txt": "A", "2.jpg": "b"}, [("a", "A"), "empty-answer"]),
    "json as the answer": ({"1.jpg": "a", "1.json": '{"total":1}'}, [("a", '{"total": 1}')]),
    "json as the row": ({"1.jpg": "a", "1.json": '{"question": "Q", "answer": "A"}'}, [("a", "A")]),
    "classes": (
        {"s/car/1.jpg": "a", "s/train/1.jpg": "b", "README.txt": "Hi"},
        [("a", "car"), ("b", "train")],
    ),
    "classes in splits": (
        {"test/cat/1.jpg": "t", "train/cat/1.jpg": "a", "train/dog/1.jpg": "b"},
        [("a", "cat"), ("b", "dog")],
    ),
    "a table": ({"x/1.jpg": "a", "y/1.jpg": "b", "gt.txt": "x/1.jpg\tA"}, [("a", "A")]),
    "no answers": ({"1.jpg": "a", "2.jpg": "b"}, ["data-missing"]),
    "boxes": ({"images/1.jpg": "a", "labels/1.txt": "0 0.5 0.5 0.2 0.2"}, ["bad-objects"]),
}


@pytest.mark.parametrize("name", ["set", "set.zip", "set.tar", "set.tar.gz"])
@pytest.mark.parametrize("form", FOLDERS)
def test_pictures_in_a_folder_or_an_archive(tmp_path, form, name):
    members, wanted = FOLDERS[form]
    assert labels(read(packed(tmp_path / name, members))) == wanted


@pytest.mark.parametrize("kept", [40 * 1024, 45 * 1024 + 100, 45 * 1024 + 512])
def test_a_shard_that_is_cut_short(tmp_path, kept):
    shard = packed(tmp_path / "0.tar", {f"{n}.{end}": "a" for n in range(30) for end in ("jpg", "txt")})
    shard.write_bytes(shard.read_bytes()[:kept])
    assert labels(read(shard))[-1] == "broken-file"


def test_shards_beside_their_statistics(tmp_path):
    for shard in "01":
        packed(
            tmp_path / f"{shard}.tar",
            {"k.jpg": shard, "k.txt": "A", "k.json": '{"key": "k", "caption": "A"}'},
        )
        (tmp_path / f"{shard}_stats.json").write_text('{"count": 1}')
    assert labels(read(tmp_path)) == [("0", "A"), ("1", "A")]


@pytest.mark.parametrize("name", ["set.zip", "set.tar"])
def test_no_member_is_written_outside_the_cache(tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for member in ("../../../../out.jpg", f"{tmp_path}/out.jpg"):
        assert labels(read(packed(tmp_path / name, {"a/1.jpg": "a", member: "b"}))) == ["broken-file"]
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == [name]


def test_the_limits_hold_in_archives_and_workbooks(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmtune.data.problems.EXPANSION_ALLOWANCE", 1 << 20)
    large, book = "x" * (2 << 20), {"[Content_Types].xml": "", "xl/workbook.xml": ""}
    for name, members in {"a.zip": {}, "a.tar.gz": {}, "book.zip": book}.items():
        assert labels(read(packed(tmp_path / name, members | {"a/1.jpg": large}))) == ["file-too-large"]
    assert labels(read(packed(tmp_path / "a.tar", {"1.jpg": "a", "1.json": "[" * 101 + "]" * 101}))) == [
        "row-too-deep"
    ]


@pytest.mark.parametrize(
    ("name", "text", "weight"),
    [
        ("meta.json", json.dumps({"a": {"annotation": "a.jsonl", "repeat_time": 2}}), 2),
        ("mix.yaml", "datasets:\n- json_path: a.jsonl\n  sampling_strategy: random:10%", 0.1),
        (
            "dataset_info.json",
            json.dumps({"a": {"file_name": "a.jsonl", "columns": {"prompt": "question"}}}),
            1,
        ),
    ],
)
def test_a_mixture_file(tmp_path, name, text, weight):
    packed(tmp_path / "set", {name: text, "a.jsonl": json_lines(records(plain))})
    assert understood(read(tmp_path / "set" / name)) == expected(tmp_path / "set")
    assert [each.weight for each in sources_of(str(tmp_path / "set" / name), ReadOptions(), print)] == [
        weight
    ]


def test_reading_imports_no_heavy_library():
    code = "import sys, vlmtune.data.reading, vlmtune.data.export, vlmtune.media.probe; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"torch", "transformers", "pyarrow", "av", "datasets"}.isdisjoint(loaded.split())
