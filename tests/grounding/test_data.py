"""Every layout of annotations, and the rows that the check names."""

import csv
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.grounding.scenes import box_at, examine, grounding_task, row, write_rows
from vlmtune.data.grounding import grounding_reader
from vlmtune.data.options import ReadOptions

BOXES = [box_at(frame) for frame in range(10, 24)]
SIZE = {"width": 128, "height": 96}
VIDSTG = {"fps": 10, "frame_count": 40, **SIZE}
TUBE = {"tube_start_frame": 10, "tube_end_frame": 24, "caption": "red bar"}
HCSTVG = {"img_num": 40, "st_frame": 10, "st_time": 5.0, "ed_time": 12.0, "bbox": BOXES}
PUBLISHED = {
    "raw VidSTG": [
        {
            "vid": "77",
            "used_segment": {"begin_fid": 4, "end_fid": 36},
            "temporal_gt": {"begin_fid": 10, "end_fid": 24},
            "captions": [{"description": "red bar", "type": "object", "target_id": 0}],
            "questions": [{"description": "what moves?", "type": "object", "target_id": 0}],
            **VIDSTG,
        }
    ],
    "converted VidSTG": {
        "videos": [
            {"video_id": 0, "original_video_id": "77", "target_id": 0, "video_path": "0001/77.mp4"}
            | {"start_frame": 4, "end_frame": 36, "qtype": "declarative", **VIDSTG, **TUBE}
        ],
        "trajectories": {"77": {"0": {str(frame): {"bbox": box_at(frame)} for frame in range(40)}}},
    },
    "raw HC-STVG 1": {"77.mp4": {"caption": "red bar", **SIZE, **HCSTVG}},
    "raw HC-STVG 2": {"77.mp4": {"English": "red bar", "img_size": [96, 128, 3], **HCSTVG}},
    "converted HC-STVG": [
        {"video_path": "0001/77.mp4", "frame_count": 40, "trajectory": BOXES, **SIZE, **TUBE}
    ],
}


@pytest.fixture(scope="module")
def task(tiny_model, videos):
    return grounding_task(tiny_model, video_folder=str(videos))


@pytest.fixture
def published(tmp_path, videos):
    (tmp_path / "video/0001").mkdir(parents=True)
    shutil.copy(videos / "wide.mp4", tmp_path / "video/0001/77.mp4")
    (tmp_path / "training/0001").mkdir(parents=True)
    frames = [
        [{"tid": 0, "bbox": {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}}]
        for x, y, width, height in map(box_at, range(40))
    ]
    vidor = {"video_path": "0001/77.mp4", "trajectories": frames}
    (tmp_path / "training/0001/77.json").write_text(json.dumps(vidor))
    return tmp_path / "annotations.json"


@pytest.mark.parametrize(("encoding", "indent"), [("utf-8", None), ("utf-8-sig", 2), ("utf-16", 2)])
@pytest.mark.parametrize("layout", PUBLISHED)
def test_published_layouts_give_the_same_tube(published, tiny_model, layout, encoding, indent):
    published.write_text(json.dumps(PUBLISHED[layout], indent=indent), encoding=encoding)
    examples, findings = examine(grounding_task(tiny_model, fps=1), published)
    assert findings == []
    sample = examples[0].sample
    assert (sample.sentence, sample.interval, sample.row) == ("red bar", range(10, 24), 1)
    assert sample.track.at(sample.interval).tolist() == BOXES
    # An HC-STVG clip counts as 20 seconds, and leaves out its last frame.
    assert list(examples[0].view.frames) == ([4, 10, 20, 30] if "VidSTG" in layout else list(range(0, 39, 2)))
    kinds = {"raw VidSTG": ["declarative", "interrogative"], "converted VidSTG": ["declarative"]}
    assert [example.sample.question_type for example in examples] == kinds.get(layout, [None])


@pytest.mark.parametrize("layout", PUBLISHED)
def test_convert_prints_a_published_set_in_our_own_layout(published, tiny_model, command, layout):
    published.write_text(json.dumps(PUBLISHED[layout]))
    code, printed, _ = command("convert", published, "--task", "grounding")
    converted = published.with_name("converted.jsonl")
    converted.write_text(printed)
    examples, findings = examine(grounding_task(tiny_model), converted)
    assert (code, findings) == (0, [])
    sample = examples[0].sample
    assert (sample.sentence, sample.interval) == ("red bar", range(10, 24))
    assert sample.track.boxes.tolist() == BOXES


def test_what_is_loose_in_a_published_set_is_a_warning(published, tiny_model):
    loose = {"caption": "ball", **SIZE, **HCSTVG, "img_num": 60, "bbox": [[-5, 0, 30, 20]] * 14}
    published.write_text(json.dumps({"77.mp4": loose}))
    examples, findings = examine(grounding_task(tiny_model), published)
    assert len(examples) == 1
    assert [(each.code, each.severity) for each in findings] == [
        ("box-outside-frame", "warning"),
        ("video-differs", "warning"),
    ]


def test_a_missing_vidor_file_and_a_cut_file_are_named(tmp_path):
    (tmp_path / "raw.json").write_text(json.dumps(PUBLISHED["raw VidSTG"]))
    (tmp_path / "cut.json").write_text(json.dumps(PUBLISHED["converted VidSTG"])[:-9])
    reading = grounding_reader(ReadOptions(), None).read(
        [str(tmp_path / "raw.json"), str(tmp_path / "cut.json")]
    )
    assert [(each.code, each.row) for each in reading.findings] == [
        ("vidor-annotation", 1),
        ("broken-file", None),
    ]


def test_boxes_move_in_a_straight_line_between_key_frames(tmp_path, task):
    keyed = row(boxes={"23": [26, 0, 10, 23], "10": [0, 0, 10, 10]})
    [example], findings = examine(task, write_rows(tmp_path / "rows.jsonl", [keyed]))
    assert findings == []
    assert example.sample.track.at([12]).tolist() == [[4, 0, 10, 12]]


def test_a_table_gives_the_same_row(tmp_path, task):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([map(str.title, row()), row().values()])
    [from_table], _ = examine(task, tmp_path / "rows.csv")
    [from_lines], _ = examine(task, write_rows(tmp_path / "rows.jsonl", [row()]))
    assert from_table.identity == from_lines.identity


BAD_ROWS = [
    ("box-outside-frame", row(boxes=[*BOXES[1:], [110, 10, 30, 20]])),
    ("box-outside-frame", row(boxes=[[200, 200, 5, 5], *BOXES[1:]])),
    ("box-outside-frame", row(boxes=[[-8, 0, 30, 20]] * 14)),
    ("bad-box", row(boxes=[[5, 5, 0, 9]] * 14)),
    ("bad-box", row(boxes=[[0.1, 0.1, 0.5, 0.5]] * 14)),
    ("bad-box", row(boxes=[[1, 2, 3], *BOXES[1:]])),
    ("bad-box", row(boxes=[[1, 2, 3, float("nan")]] * 14)),
    ("interval-outside-clip", row(30, 41)),
    ("interval-outside-clip", row(-1, 5)),
    ("interval-outside-clip", row(clip_start=12, clip_end=40)),
    ("interval-outside-clip", row(clip_start=0, clip_end=41)),
    ("empty-interval", row() | {"end": 10}),
    ("boxes-miss-interval", row(boxes=BOXES[1:])),
    ("boxes-miss-interval", row(boxes={"10": BOXES[0], "20": BOXES[0]})),
    ("grounding-field", row() | {"start": 1.5}),
    ("grounding-field", row(sentence=" ")),
    ("grounding-field", {"video": "wide.mp4"}),
    ("sentence-too-long", row(sentence="ball " * 33)),
    ("media-missing", row(video="absent.mp4")),
]


def test_every_bad_row_is_named_in_one_pass_and_the_rest_are_kept(tmp_path, task):
    rows = [row(), *(bad for _, bad in BAD_ROWS), row(0, 40)]
    examples, findings = examine(task, write_rows(tmp_path / "rows.jsonl", rows))
    assert [example.sample.row for example in examples] == [1, len(rows)]
    assert sorted((each.row, each.code, each.severity) for each in findings) == [
        (number, code, "error") for number, (code, _) in enumerate(BAD_ROWS, 2)
    ]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["10", "x"]), inner),
    max_leaves=6,
)
SOUND_RECORDS = [
    row(),
    *PUBLISHED["converted HC-STVG"],
    PUBLISHED["raw HC-STVG 2"]["77.mp4"] | {"video_path": "wide.mp4"},
]


@given(st.sampled_from([(record, key) for record in SOUND_RECORDS for key in record]), JSON_VALUES)
def test_any_value_in_any_field_gives_an_example_or_an_error(tmp_path_factory, task, place, value):
    record, key = place
    path = write_rows(tmp_path_factory.getbasetemp() / "odd.jsonl", [row(), record | {key: value}])
    examples, findings = examine(task, path)
    assert (len(examples) == 2) != any(each.severity == "error" and each.row == 2 for each in findings)
