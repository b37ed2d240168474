import base64

import pytest

from tests.reading.rows import (
    codes,
    dialogue,
    expected,
    json_text,
    llava,
    plain,
    read,
    read_texts,
    records,
    turns_of,
    understood,
)
from vlmtune.data.marks import prompt_sample, split_marks
from vlmtune.data.options import ReadOptions
from vlmtune.findings import InputError


def messages(question, answer, **fields):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        **fields,
    }


def parts(image_part):
    def layout(image, question, answer):
        content = [image_part(image)] if image else []
        return messages([*content, {"type": "text", "text": question}], [{"type": "text", "text": answer}])

    return layout


def trl(image, question, answer):
    placeholder = parts(lambda image: {"type": "image", "text": None, "index": 0})
    return {**placeholder(image, question, answer), "images": [image] if image else []}


def conversational_prompt(*row):
    record = trl(*row)
    return {
        "prompt": record["messages"][:1],
        "completion": record["messages"][1:],
        "images": record["images"],
    }


def mark(image, text="<image>"):
    return text if image else ""


LAYOUTS = {
    "llava": llava,
    "mark and list": lambda i, q, a: messages(mark(i) + q, a, images=[i] if i else []),
    "trl": trl,
    "openai": parts(lambda image: {"type": "image_url", "image_url": {"url": image, "detail": "low"}}),
    "openai responses": parts(lambda image: {"type": "input_image", "image_url": image}),
    "qwen": parts(lambda image: {"type": "image", "image": image}),
    "transformers": parts(lambda image: {"type": "image", "path": image}),
    "untyped part": parts(lambda image: {"image": image}),
    "named twice": lambda i, q, a: {**parts(lambda image: {"image": image})(i, q, a), "image": i},
    "bare turns": lambda *row: parts(lambda image: {"image": image})(*row)["messages"],
    "prompt and completion": lambda i, q, a: {"image": i, "prompt": q, "completion": a},
    "conversational prompt": conversational_prompt,
    "alpaca": lambda i, q, a: {"instruction": mark(i) + q, "input": "", "output": a, "images": [i]},
    "input and output": lambda i, q, a: {"image": i, "input": q, "output": a},
    "columns": plain,
    "columns beside bookkeeping": lambda *row: {**plain(*row), "id": 1, "questionId": 2, "source": "x"},
    "file_name": lambda i, q, a: {"file_name": i, "query": q, "response": [a]},
    "cauldron": lambda i, q, a: {"images": [i], "texts": [{"user": q, "assistant": a, "source": "x"}]},
    "qwen-vl": lambda i, q, a: dialogue(mark(i, f"Picture 1: <img>{i}</img>\n") + q, a),
    "gemini": lambda i, q, a: {
        "contents": [
            {"role": "user", "parts": [{"fileData": {"fileUri": i}}] * bool(i) + [{"text": q}]},
            {"role": "model", "parts": [{"text": a}]},
        ]
    },
    "ollama": lambda i, q, a: {
        "messages": [{"role": "user", "content": q, "images": [i]}, {"role": "assistant", "content": a}]
    },
    "donut": lambda i, q, a: {
        "file_name": i,
        "ground_truth": json_text({"gt_parses": [{"question": q, "answer": a}]}),
    },
    "label studio": lambda i, q, a: {
        "data": {"ocr": i and f"/data/local-files/?d={i}", "question": q},
        "annotations": [{"result": [{"from_name": "a", "value": {"text": [a]}}]}],
    },
    "mplug-owl": lambda i, q, a: {"image": i, "text": mark(i, "Human: <image>\n") + f"Human: {q}\nAI: {a}"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", ["lines", "list", "one row"])
def test_every_layout_gives_the_same_rows(tmp_path, layout, shape):
    rows = records(LAYOUTS[layout])
    reading = read(
        tmp_path / "rows.json", {"lines": rows, "list": json_text(rows), "one row": rows[:1]}[shape]
    )
    assert understood(reading) == expected(tmp_path)[: 1 if shape == "one row" else None]
    assert reading.findings == []


@pytest.fixture
def one(tmp_path):
    def read_one(row, **options):
        reading = read(tmp_path / "rows.jsonl", [row], **options)
        assert len(understood(reading)) == 1
        return reading.samples[0]

    return read_one


def test_role_names_can_be_set(one):
    row = {"conversations": [{"from": "Doctor", "value": "Q"}, {"from": "human", "value": "A"}]}
    assert turns_of(one(row, user_key="doctor", assistant_key="human")) == [("user", "Q"), ("assistant", "A")]


def test_columns_can_be_named(one, tmp_path):
    row = {"Foto": "a.jpg", "Frage": "Q", "text": "A", "answer": "not this"}
    sample = one(row, columns={"image": "foto", "question": "Frage", "answer": "text"})
    assert turns_of(sample) == [("user", "<image>Q"), ("assistant", "A")]
    assert sample.images[0].location == str(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("columns", "row"), [({"answer": "anser"}, 1), ({"image": "pic"}, None), ({"mine": "answer"}, None)]
)
def test_a_wrong_column_setting_is_an_error(tmp_path, columns, row):
    reading = read(tmp_path / "rows.jsonl", [{"question": "Q", "answer": "A"}], columns=columns)
    assert codes(reading) == [(row, "unknown-column")]


def test_a_caption_follows_the_image_alone(one):
    assert turns_of(one({"file_name": "a.jpg", "text": "A cat."})) == [
        ("user", "<image>"),
        ("assistant", "A cat."),
    ]
    assert one({"file_name": "a.MP4", "text": "A cat."}).turns[0].text == "<video>"


def test_alpaca_joins_its_input_and_history(one):
    sample = one(
        {"instruction": "Add.", "input": "1 2", "output": 3, "history": [["Hi", "Ho"]], "system": "S"}
    )
    assert [turn.text for turn in sample.turns] == ["S", "Hi", "Ho", "Add.\n1 2", "3"]


def test_a_transcript_keeps_its_preamble_and_turns(one):
    text = "Be kind.\nHuman: <|video|>\nHuman: What?\nAI: A dog.\nIt runs.\nHuman: Why?\nAI: Joy."
    sample = one({"text": text, "video": "a.mp4", "task_type": "llava_sft"})
    assert [turn.text for turn in sample.turns] == [
        "Be kind.",
        "<video>What?",
        "A dog.\nIt runs.",
        "Why?",
        "Joy.",
    ]


def test_the_default_system_prompt_is_for_rows_without_one(one):
    assert turns_of(one(dialogue("Q", "A"), system_prompt="Default"))[0] == ("system", "Default")
    assert turns_of(one(dialogue("Q", "A", system_prompt="Own"), system_prompt="Default"))[0] == (
        "system",
        "Own",
    )
    row = messages("Q", "A")
    row["messages"].insert(0, {"role": "System", "content": "Turn"})
    assert [turn.text for turn in one(row, system_prompt="Default").turns] == ["Turn", "Q", "A"]


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("<image>\nQ", "<image>Q"),
        ("Q\n<image>", "Q<image>"),
        ("<image>\n\nQ", "<image>\nQ"),
        ("P\n<image>\nQ", "P\n<image>Q"),
        ("P <image> Q", "P <image> Q"),
    ],
)
def test_one_newline_beside_a_mark_is_dropped(one, written, kept):
    assert one(dialogue(written, "A", image="a.jpg")).turns[0].text == kept


def test_named_and_listed_images_keep_their_order(one):
    row = messages("<image>", "A", images=["/1.jpg", "/3.jpg"])
    row["messages"] += messages([{"type": "image", "url": "/2.jpg"}, {"type": "image"}], "B")["messages"]
    assert [image.location for image in one(row).images] == ["/1.jpg", "/2.jpg", "/3.jpg"]


@pytest.mark.parametrize(
    "fields",
    [
        {"images": "/a.jpg; /b.jpg"},
        {"image_2": "/b.jpg", "image_1": "/a.jpg"},
        {"image": None, "images": ["/a.jpg", "file:///b.jpg"]},
    ],
)
def test_several_images(one, fields):
    sample = one({**fields, "question": "Q", "answer": "A"})
    assert [image.location for image in sample.images] == ["/a.jpg", "/b.jpg"]


def test_media_folders(one, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = dialogue("<image><image><video>", "A", image=["a.jpg", "/b.jpg"], video="../c.mp4")
    sample = one(row, image_folder="pictures", video_folder="films/new")
    assert [medium.location for medium in sample.media] == [
        f"{tmp_path}/pictures/a.jpg",
        "/b.jpg",
        f"{tmp_path}/films/c.mp4",
    ]


def test_a_data_uri_is_embedded(one):
    content = bytes(range(256))
    for encoded in (base64.b64encode(content), base64.urlsafe_b64encode(content).rstrip(b"=")):
        assert one(plain(f"data:image/png;base64,{encoded.decode()}", "Q", "A")).images[0].content == content


def test_videos(one):
    def videos(marks=1, **fields):
        return one(dialogue("<video>" * marks, "A", **fields)).videos

    assert [video.location for video in videos(2, video=["/a.mp4", "/b.gif"])] == ["/a.mp4", "/b.gif"]
    (frames,) = videos(video=["/1.jpg", "/2.jpg"], fps=5)
    assert ([frame.location for frame in frames.frames], frames.fps) == (["/1.jpg", "/2.jpg"], 5)
    for (clip,) in (
        videos(video="a.mp4", start="1,5", end="1:02.5"),
        videos(video={"path": "a.mp4", "start_time": 1.5, "end_time": 62.5}),
        one(
            messages([{"type": "video", "video": "a.mp4", "video_start": 1.5, "video_end": 62.5}], "A")
        ).videos,
    ):
        assert (clip.start, clip.end) == (1.5, 62.5)


def turns(*roles):
    return {"messages": [{"role": role, "content": "x"} for role in roles]}


FAULTS = [
    ("mark-mismatch", dialogue("<image><image>Q", "A", image="a.jpg")),
    ("mark-mismatch", dialogue("<image>Q", "A", image=["a.jpg", "b.jpg"])),
    ("mark-mismatch", dialogue("<image>Q", "A")),
    ("mark-mismatch", dialogue("<video>Q", "A", image="a.jpg")),
    ("mark-misplaced", dialogue("Q", "<image>A", image="a.jpg")),
    ("turn-order", turns("assistant", "user")),
    ("turn-order", turns("user", "assistant", "assistant")),
    ("turn-order", turns("user", "assistant", "user")),
    ("turn-order", turns("user", "assistant", "system")),
    ("turn-order", turns("system", "system", "user", "assistant")),
    ("turn-order", turns()),
    ("unknown-role", turns("user", "narrator")),
    ("empty-answer", dialogue("Q", " \n")),
    ("empty-answer", dialogue("Q", None)),
    ("empty-answer", plain("a.jpg", "Q", float("nan"))),
    ("empty-question", dialogue("", "A")),
    ("bad-turn", {"conversations": ["Q", "A"]}),
    ("bad-turn", messages([{"type": "audio", "audio": "a.wav"}], "A")),
    ("bad-turn", {"messages": [{"user": "Q", "assistant": "A", "weight": 0}]}),
    ("bad-turn", {"messages": [{"user": "Q", "assistant": "A", "weight": 0.5}]}),
    ("not-text", plain("a.jpg", {"a": 1}, "A")),
    ("bad-media-field", plain({"size": 3}, "Q", "A")),
    ("bad-media-field", plain("data:image/png;base64,???", "Q", "A")),
    ("url-not-allowed", plain("http://127.0.0.1/a.jpg", "Q", "A")),
    ("bad-time", dialogue("<video>", "A", video="a.mp4", start=3, end=2)),
    ("bad-time", dialogue("<video>", "A", video="a.mp4", start="soon")),
    ("unknown-layout", {"a": 1}),
    ("unknown-layout", {"text": "Just text."}),
    ("unknown-layout", 7),
]


def test_every_fault_is_found_in_one_pass_with_its_row(tmp_path):
    path = tmp_path / "rows.jsonl"
    reading = read(path, [dialogue("Q", "A"), *(row for _, row in FAULTS), dialogue("Q", "A")])
    assert codes(reading) == [(row, code) for row, (code, _) in enumerate(FAULTS, 2)]
    assert {(finding.file, finding.severity) for finding in reading.findings} == {(str(path), "error")}
    assert [sample.row for sample in reading.samples] == [1, reading.rows]


def test_half_a_character_is_an_error(tmp_path):
    reading = read(tmp_path / "rows.jsonl", '{"question": "Q", "answer": "cut \\ud83d"}')
    assert codes(reading) == [(1, "broken-character")]


@pytest.mark.parametrize(
    ("row", "finding", "question"),
    [
        (
            dialogue("Q", "A", image=["a.jpg", "b.jpg"], video="c.mp4"),
            (1, "marks-added"),
            "<image><image><video>Q",
        ),
        (plain("a.jpg", "Q", ["A", "B"]), (None, "several-answers"), "<image>Q"),
        (plain("a.jpg", "", "A"), (1, "question-left-out"), "<image>"),
        (dialogue("Q\0", "A"), (1, "control-character"), "Q\0"),
        ({"turns": 1, "clip": 0.3, "question": "Q", "answer": "A"}, (None, "column-unused"), "Q"),
        ({"label": "B", "question": "Q", "answer": "A"}, (None, "column-unused"), "Q"),
    ],
)
def test_a_guess_comes_with_a_warning(tmp_path, row, finding, question):
    reading = read(tmp_path / "rows.jsonl", [row])
    assert codes(reading) == [finding]
    assert understood(reading)[0][1] == [("user", question), ("assistant", "A")]


def test_split_marks():
    assert split_marks("<image><video>a <image>") == ["<image>", "<video>", "a ", "<image>"]


def test_a_prompt_follows_the_same_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = prompt_sample("Q", ["a.jpg"], [], "S")
    assert turns_of(sample) == [("system", "S"), ("user", "<image>Q")]
    assert sample.images[0].location == str(tmp_path / "a.jpg")
    assert turns_of(prompt_sample("Q\n<video>", [], ["a.mp4"], None)) == [("user", "Q<video>")]
    with pytest.raises(InputError, match="is empty"):
        prompt_sample("Q", [""], [], None)
    with pytest.raises(InputError, match="is 1 <image> mark but 2 images"):
        prompt_sample("<image>", ["a.jpg", "b.jpg"], [], None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "One, two.\r\n\r\n[Three]\r\n"),
        ("a.csv", 'id,Text\n1,"One, two."\n2,[Three]\n'),
        ("a.csv", 'text\n"One, two."\n[Three]\n'),
        ("a.jsonl", '{"text": "One, two."}\n{"text": "[Three]"}\n'),
        ("a.json", '["One, two.", "[Three]"]'),
        ("a.json", '{"texts": ["One, two.", "[Three]"]}'),
    ],
)
def test_plain_text(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    reading = read_texts([str(tmp_path / name)], ReadOptions())
    assert [(sample.row, sample.text) for sample in reading.samples] == [(1, "One, two."), (2, "[Three]")]


def test_plain_text_faults(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": " "}\n{"body": "x"}\n')
    paths = [str(tmp_path / "a.jsonl")]
    assert codes(read_texts(paths, ReadOptions())) == [(1, "empty-text"), (2, "unknown-layout")]
    assert read_texts(paths, ReadOptions(columns={"text": "body"})).samples[0].text == "x"
