"""Every field of a row is used, or is bookkeeping, or is named."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.reading.rows import codes, dialogue, plain, read, read_samples, table, turns_of
from tests.reading.test_layouts import LAYOUTS, messages
from vlmtune.data.export import to_record
from vlmtune.data.options import ReadOptions
from vlmtune.data.reading import prompts_of
from vlmtune.settings.schema import Settings


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fields") / "rows.jsonl"


@pytest.fixture
def one(path):
    def read_one(row, **options):
        reading = read(path, [row], **options)
        assert [str(each) for each in reading.findings if each.severity == "error"] == []
        (sample,) = reading.samples
        return sample

    return read_one


def texts(sample):
    return [turn.text for turn in sample.turns]


# The fields that would change what is learnt, each with content in which `zebra` can be looked for.
WEIGHTY = {
    "zebra.png": "mask reference_image Bild depthMap image_2 video thumbnail",
    "A zebra crosses here.": "context Hint passage reasoning rationale explanation solution lecture system instruction",
    ("zebra", "horse"): "choices Options candidates questions",
    0.25: "weight score Rating reward quality loss_scale",
    False: "loss train is_correct label is_train accepted",
    (1, 2, 3, 4): "bbox boxes objects",
    "masks/a.png": "segmentation_mask input_image",
    "http://127.0.0.1/zebra.jpg": "second_view",
    "test": "split Set",
    "zebra.wav": "audio speech",
}
FIELDS = [
    (name, list(value) if isinstance(value, tuple) else value)
    for value, names in WEIGHTY.items()
    for name in names.split()
]
OTHER_NAMES = st.from_regex("x[a-z]{1,8}", fullmatch=True) | st.sampled_from(
    ["note", "source", "input_text", "error", "caption", "text", "fps", "page"]
)
OTHER_VALUES = st.sampled_from(["it is a zebra", ["zebra", "zebra"], {"kind": "zebra"}])


def objects_in(value):
    """The row, its turns and their parts."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    inner = [
        each
        for item in items
        if isinstance(item, list) or isinstance(value, list)
        for each in objects_in(item)
    ]
    return [value, *inner] if isinstance(value, dict) else inner


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25)
@given(st.data(), st.sampled_from(FIELDS) | st.tuples(OTHER_NAMES, OTHER_VALUES))
def test_an_added_field_is_used_or_named(path, layout, data, field):
    name, value = field
    row = LAYOUTS[layout]("a.jpg", "Which animal?", "A horse")
    before = [to_record(sample, "messages") for sample in read(path, [row]).samples]
    places = objects_in(row)[: 1 if layout == "label studio" else None]
    target = data.draw(st.sampled_from(places)) if value is not False else places[0]
    if (
        name in target
        or (name == "source" and not isinstance(value, str))
        or (value is False and target is not row)
    ):
        return
    target[name] = value
    reading = read(path, [row])
    after = [to_record(sample, "messages") for sample in reading.samples]
    is_used = after not in (before, []) and any(each in json.dumps(after) for each in ("zebra", "1, 2, 3, 4"))
    stops = any(each.severity == "error" for each in reading.findings)
    is_named = any(name in each.message for each in reading.findings)
    assert is_used or stops or (is_named and field not in FIELDS), (row, reading.findings)


@pytest.mark.parametrize(("name", "value"), FIELDS)
def test_ignore_columns_settles_any_field(path, name, value):
    row = plain("a.jpg", "Q", "A")
    reading = read(path, [row | {name: value}], ignore_columns=[name.upper()])
    assert (reading.samples, reading.findings) == (read(path, [row]).samples, [])
    assert reading.samples[0].fields == {name: value}


@pytest.mark.parametrize("setting", ["ignore_columns", "answer_columns"])
def test_a_name_that_matches_no_column_is_an_error(path, setting):
    reading = read(
        path, [plain("a.jpg", "Q", "A")], **{setting: ["answer", "totl"][setting == "ignore_columns" :]}
    )
    assert codes(reading) == [(None, "unknown-column")] and "totl" in reading.findings[0].message


def test_a_copy_of_what_is_used_is_no_finding(path):
    row = messages(
        "<image>Why is it so?", "Because", prompt="Why is it so?", image="p/a.jpg", file_name="a.jpg"
    )
    assert read(path, [row | {"coco_url": "http://127.0.0.1/1.jpg", "weight": 1}]).findings == []


def test_several_picture_columns(one):
    sample = one({"after": "/b.png", "before": "/a.png", "answer": "A"}, columns={"image": "before,after"})
    assert [image.location for image in sample.images] == ["/a.png", "/b.png"]


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"choices": ["fog", "rain"], "answer": 1}, "B"),
        ({"options": "['fog', 'rain']", "answer": "1"}, "B"),
        ({"options": ["(A) fog", "(B) rain"], "answer": "rain"}, "rain"),
        ({"choices": {"A": "fog", "B": "rain"}, "answer": "B"}, "B"),
        ({"choices": {"text": ["fog", "rain"], "label": ["A", "B"]}, "correct_choice_idx": 0}, "A"),
        ({"A": "fog", "B": "rain", "C": None, "answer": "B"}, "B"),
        ({"option_1": "fog", "option_2": "rain", "label": 1}, "B"),
    ],
)
def test_choices(one, fields, answer):
    assert texts(one({"question": "Q", "hint": "H", **fields})) == ["H\nQ\nA. fog\nB. rain", answer]


@pytest.mark.parametrize("rows", [[(["a", "b"], 1), (["a", "b"], 2)], [(["a", "b"], "1"), (["1", "5"], "1")]])
def test_indices_that_could_be_read_two_ways_stop_the_check(path, rows):
    rows = [{"question": "Q", "choices": choices, "answer": answer} for choices, answer in rows]
    assert (None, "bad-choices") in codes(read(path, rows))
    reading = read(path, rows, choices_start_at=1)
    assert (reading.findings, reading.samples[0].turns[1].text) == ([], "A")


@pytest.mark.parametrize(
    "answer",
    [{"type": "invoice", "text": "é"}, [{"label": "a"}], [1, 2, 3, 4], {"text": "a", "lang": "en"}, {}],
)
def test_json_as_an_answer(one, answer):
    for row in (plain("a.jpg", "Q", answer), messages("Q", answer)):
        assert one(row).turns[1].text == json.dumps(answer, ensure_ascii=False)


def test_choices_do_not_hide_that_the_question_is_missing(path):
    row = {"image": "a.jpg", "choices": ["x", "y"], "answer": 0}
    assert codes(read(path, [row, row | {"question": "Q"}])) == [(1, "question-left-out")]


def test_other_answers_are_kept_for_scoring(one):
    turn = one({"question": "Q", "answers": ["no idea", "coke", "coke", "cola"]}).turns[1]
    assert (turn.text, turn.alternatives) == ("coke", ("no idea", "cola"))
    turn = one({"question": "Q", "multiple_choice_answer": "a", "answers": [{"answer": "b"}]}).turns[1]
    assert (turn.text, turn.alternatives) == ("a", ("b",))


def test_templates_build_both_turns(one):
    row = {"image": "a.jpg", "Shop Name": "Z", "total": 8, "meta": {"tags": ["x"]}, "context": "C"}
    question = Settings(
        question_template=r"{context}\n{image} at {shop name}, {meta.tags[0]}?"
    ).question_template
    sample = one(
        row, question_template=question, answer_template='{"a": {"total": {total:.2f}}, "meta": {meta}}'
    )
    assert texts(sample) == ["C<image> at Z, x?", '{"a": {"total": 8.00}, "meta": {"tags": ["x"]}}']


@pytest.mark.parametrize("template", ["{totl}", "{answer.__class__}"])
def test_a_template_only_looks_fields_up(path, template):
    assert codes(read(path, [plain("a.jpg", "Q", "A")], answer_template=template)) == [(1, "unknown-column")]


def test_answer_columns(tmp_path):
    text = "Receipts\n" + table([("a.jpg", "Café", "007")], ("Scan", "Vendor", "No"))
    options = {"columns": {"image": "scan"}, "question_template": "Read.", "answer_columns": ["vendor", "No"]}
    reading = read(tmp_path / "rows.csv", text, **options)
    assert (texts(reading.samples[0]), reading.findings) == (
        ["<image>Read.", '{"vendor": "Café", "No": "007"}'],
        [],
    )


def test_train_on_the_last_turn(one):
    sample = one({"question": "Q", "answer": "A", "history": [["Hi", "Ho"]]}, train_on="last_turn")
    assert [turn.is_supervised for turn in sample.turns] == [False, False, False, True]


SCHEMA = {"name": "zoom", "parameters": {"type": "object"}}
CALL = {"name": "zoom", "arguments": {"x": 1}}
WITH_TOOLS = {
    "openai": {
        "tools": [{"type": "function", "function": SCHEMA}],
        "messages": [
            {"role": "user", "content": "Q"},
            {
                "role": "assistant",
                "reasoning_content": "R",
                "tool_calls": [{"function": CALL | {"arguments": '{"x":1}'}}],
            },
            {"role": "tool", "content": '{"seen": 2}'},
            {"role": "assistant", "content": "A"},
        ],
    },
    "sharegpt": {
        "tools": json.dumps([SCHEMA]),
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": json.dumps(CALL), "thinking": "R"},
            {"from": "observation", "value": {"seen": 2}},
            {"from": "gpt", "value": "A"},
        ],
    },
    "anthropic": {
        "tools": [{"name": "zoom", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": "Q"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "R", "signature": "s"},
                    {"type": "tool_use", "name": "zoom", "input": {"x": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": '{"seen": 2}'}]},
            {"role": "assistant", "content": "A"},
        ],
    },
    "gemini": {
        "tools": [{"functionDeclarations": [SCHEMA]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "R", "thought": True},
                    {"functionCall": {"name": "zoom", "args": {"x": 1}}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"response": {"seen": 2}}}]},
            {"role": "model", "parts": [{"text": "A"}]},
        ],
    },
}


@pytest.mark.parametrize("vendor", WITH_TOOLS)
def test_tools_and_reasoning(path, vendor):
    reading = read(path, [WITH_TOOLS[vendor]])
    (sample,) = reading.samples
    assert reading.findings == []
    assert to_record(sample, "messages") == {
        "tools": [{"type": "function", "function": SCHEMA}],
        "messages": [
            {"role": "user", "content": "Q"},
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "R",
                "tool_calls": [{"type": "function", "function": CALL}],
            },
            {"role": "tool", "content": '{"seen": 2}'},
            {"role": "assistant", "content": "A"},
        ],
    }
    assert read(path, [to_record(sample, "llava")]).samples == [sample]


def test_rows_without_answers(tmp_path):
    rows = [{"image": "a.jpg", "id": 7, "solution": "3", "score": 0}, dialogue("Q", "A"), {"id": 9}]
    reading = prompts_of(rows, ReadOptions(default_question="D"))
    assert [(turns_of(each), each.fields) for each in reading.samples] == [
        ([("user", "<image>D")], {"id": 7, "solution": "3", "score": 0}),
        ([("user", "Q")], {"answer": "A"}),
    ]
    assert (codes(reading), [each.value for each in reading.rejected]) == (
        [(3, "unknown-layout")],
        [{"id": 9}],
    )
    (tmp_path / "a.mp4").touch()
    (sample,) = read_samples(
        [str(tmp_path)], ReadOptions(prompts_only=True, question_template="Why?")
    ).samples
    assert turns_of(sample) == [("user", "<video>Why?")]


@pytest.mark.parametrize(
    ("splits", "trained", "scored"),
    [
        ("test Train val", "Train", "val"),
        ("train test", "train", "test"),
        ("test test", "which-split", "test test"),
        ("north south", "north south", "north south"),
    ],
)
def test_a_split_column(path, splits, trained, scored):
    rows = [{"question": "Q", "answer": split, "split": split} for split in splits.split()]
    for held_out, wanted in ((False, trained), (True, scored)):
        reading = read(path, rows, held_out=held_out)
        errors = [each.code for each in reading.findings if each.severity == "error"]
        assert [sample.turns[1].text for sample in reading.samples] + errors == wanted.split()
