"""One suite over every family, tiny and random, against the stock processor and a plain peft loop."""

import json
from dataclasses import replace

import pytest
import torch

import vlmtune
from tests.families import compare, oracle, templates
from tests.families.rows import IMAGE_ROWS, MIXED_ROWS, TEXT_ROWS, VIDEO_ROWS, row, write_held_out, write_rows
from tests.families.tiny import FAMILIES, tiny_model
from vlmtune.settings.rows import read_rows
from vlmtune.tasks.chat import ChatTask

every_family = pytest.mark.parametrize("family", FAMILIES)


def sampled(names, *always):
    """`make test` takes the families in `always`, and `make test-all` the others too."""
    marked = [pytest.param(name, marks=() if name in always else pytest.mark.exhaustive) for name in names]
    return pytest.mark.parametrize("family", marked)


WITH_VIDEO = [name for name, (*_, takes_video) in FAMILIES.items() if takes_video]


def rows_for(family):
    if family == "phi4_multimodal":  # each of its pictures is over 500 tokens
        return [*IMAGE_ROWS[:2], IMAGE_ROWS[3], *TEXT_ROWS]
    return TEXT_ROWS if family == "text" else MIXED_ROWS + VIDEO_ROWS * FAMILIES[family][2]


def encoded(family, data, **settings):
    settings = vlmtune.Settings(model_id=tiny_model(family), **compare.QUICK, **settings)
    task = ChatTask(settings)
    examples, findings = task.encode(read_rows(settings, [str(data)]).samples)
    assert not findings
    return task, examples


@every_family
def test_ids_are_the_stock_processors_and_only_answers_are_supervised(family, tmp_path):
    rows = rows_for(family)
    _, examples = encoded(family, write_rows(tmp_path, rows))
    processor, end = oracle.load_processor(tiny_model(family)), FAMILIES[family][1]
    for record, example in zip(rows, examples, strict=True):
        found = [
            (sequence.ids()[: answer.start].tolist(), labels[labels >= 0].tolist())
            for sequence in example.sequences
            for answer in sequence.answers
            for labels in [replace(sequence, answers=(answer,)).labels(sequence.ids())]
        ]
        assert found == [
            (inputs["input_ids"][0, : inputs["input_ids"].shape[1] - len(reply) + 1].tolist(), reply.tolist())
            for inputs, reply in oracle.answered(processor, record, tmp_path, end)
        ]


# On the fast path these run the same code as a neighbour that is not listed.
ALIKE = (
    "llava_interleave",
    "vipllava",
    "qwen2_vl",
    "qwen3_5",
    "gemma4_unified",
    "glm4v",
    "glm_ocr",
    "llama4",
    "gemma4",
    "qwen3_vl_moe",
    "paddleocr_vl",
)
PLAIN_SAMPLE = (
    "llava",
    "llava_onevision",
    "qwen2_5_vl",
    "mllama",
    "gemma3",
    "smolvlm",
    "phi4_multimodal",
    "text",
)
BOTH_PATHS = [
    pytest.param(
        name,
        fast,
        marks=() if (name not in ALIKE if fast else name in PLAIN_SAMPLE) else pytest.mark.exhaustive,
    )
    for name in FAMILIES
    for fast in (True, False)
]


@pytest.mark.parametrize(("family", "fast"), BOTH_PATHS)
def test_loss_and_gradients_equal_a_plain_loop(family, fast, tmp_path, capsys):
    rows, start = rows_for(family), tmp_path / "start"
    data, model = write_rows(tmp_path, rows), compare.random_adapter(family, start)
    loss = oracle.served_loss(
        model, oracle.load_processor(tiny_model(family)), rows, tmp_path, FAMILIES[family][1]
    )
    loss.backward()
    expected = {
        name.replace(".default", ""): w.grad for name, w in model.named_parameters() if w.requires_grad
    }

    step = {"per_device_train_batch_size": len(rows), **compare.ONE_PLAIN_STEP}
    run = compare.train(family, data, tmp_path / "run", fast=fast, lora_weight_path=start, **step)

    before, after = compare.saved_tensors(start), compare.saved_tensors(run)
    assert compare.losses(run) == pytest.approx([loss.item()], rel=1e-5)
    assert compare.relative_error({name: before[name] - after[name] for name in after}, expected) < 1e-4
    errors = capsys.readouterr().err
    assert "Using the plain one" not in errors and "self-test" not in errors
    work = json.loads((run / "summary.json").read_text())["work"]
    if fast and family != "text":
        assert work["tower_runs"] < work["media"]
        assert work["tokens_computed"] < work["tokens"] * (1 if family in ("mllama", "llama4") else 0.95)


@sampled(FAMILIES, *PLAIN_SAMPLE, "llava_next_video", "qwen3_vl", "internvl", "qwen3_5_moe")
def test_the_run_reloads_in_stock_transformers(family, tmp_path):
    rows = rows_for(family)
    parts = {} if family == "text" else {"projector_tuning": "full", "vision_tuning": "lora"}
    data = write_rows(tmp_path, rows)
    settings = {"max_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": len(rows), **parts}
    held_out = write_held_out(tmp_path, rows)
    run = compare.train(family, data, tmp_path / "run", eval_data_path=held_out, max_new_tokens=4, **settings)
    rows = json.loads(held_out.read_text())

    model, processor = compare.stock_model(family, run), oracle.load_processor(run)
    with torch.no_grad():
        loss = oracle.served_loss(model, processor, rows, held_out.parent, FAMILIES[family][1])
    summary = json.loads((run / "summary.json").read_text())
    assert summary["after"]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert summary["after"]["loss"] < summary["before"]["loss"]

    answers = [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]
    tokenizer = getattr(processor, "tokenizer", processor)
    for number in (1, len(rows)):
        record = rows[number - 1]
        inputs = oracle.stock_inputs(processor, record, held_out.parent, turns=-1, as_prompt=True)
        stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(FAMILIES[family][1])]
        generated = model.generate(**inputs, max_new_tokens=4, do_sample=False, eos_token_id=stops)
        stock = tokenizer.decode(generated[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        said = stock.rpartition("</think>")[2]  # a random model may end a reasoning that it never began
        assert [each["answer"] for each in answers if each["row"] == number][-1] == said.strip()


@sampled(
    [name for name in FAMILIES if name != "text"],
    "llava_next",
    "qwen3_vl",
    "mllama",
    "idefics3",
    "phi4_multimodal",
)
def test_cached_tower_outputs_serve_a_projector_that_trains(family, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rows = rows_for(family)
    data = write_rows(tmp_path, rows)
    settings = {"projector_tuning": "full", "per_device_train_batch_size": len(rows)} | compare.ONE_PLAIN_STEP
    settings |= {"max_steps": 2, "learning_rate": 0.1}
    if family == "gemma4":  # a second update magnifies its rounding, so only the step from the cache moves it
        settings |= {"warmup_steps": 1}
    fast, plain = (
        compare.train(family, data, tmp_path / str(fast), fast=fast, **settings) for fast in (True, False)
    )
    assert compare.losses(fast) == pytest.approx(compare.losses(plain), rel=1e-5)
    assert compare.relative_error(compare.saved_tensors(fast), compare.saved_tensors(plain)) < 1e-5
    work = json.loads((fast / "summary.json").read_text())["work"]
    distinct = {item.key for row in encoded(family, data)[1] for item in row.sequences[-1].media}
    assert work["tower_runs"] == len(distinct) or family == "gemma4_unified"  # which has no tower to spare


@sampled(WITH_VIDEO, "llava_onevision", "qwen2_5_vl", "internvl", "smolvlm", "glm4v")
def test_pictures_and_clips_of_unequal_length_in_one_row(family, tmp_path):
    rows = [
        row(
            "<video> then <image> then <video>",
            "yes",
            image="a.png",
            video=[{"path": "one.mp4", "end": 0.5}, "two.mp4"],
        ),
        row("<image><video>", "no", image="b.png", video="two.mp4"),
    ]
    data = write_rows(tmp_path, rows)
    settings = {
        "max_steps": 2,
        "learning_rate": 0.01,
        "eval_data_path": write_held_out(tmp_path, rows),
        "max_new_tokens": 2,
    }
    fast, plain = (
        compare.train(family, data, tmp_path / str(fast), fast=fast, **settings) for fast in (True, False)
    )
    assert compare.losses(fast) == pytest.approx(compare.losses(plain), rel=1e-4)


def test_each_answer_is_learned_as_served_when_the_template_rewrites_earlier_turns(tmp_path):
    (tmp_path / "template.jinja").write_text(templates.THINKING)
    data = write_rows(tmp_path, [row("one?", "<think>hm</think>red", "two?", "<think>ah</think>blue")])
    task, (example,) = encoded("text", data, chat_template=tmp_path / "template.jinja")
    decode = task.preprocessor.tokenizer.decode
    labels = [sequence.labels(sequence.ids()) for sequence in example.sequences]
    assert [decode(each[each >= 0]) for each in labels] == [
        "<think>hm</think>red<|im_end|>",
        "<think>ah</think>blue<|im_end|>",
    ]
    assert "hm" not in decode(example.sequences[1].ids())


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "llava_next", "internvl", "mllama"])
def test_lengths_for_many_picture_sizes_are_the_stock_processors(family, tmp_path):
    from PIL import Image

    rows = []
    for index in range(24):
        Image.new("RGB", (30 + 7 * index, 200 - 6 * index), "red").save(tmp_path / f"{index}.png")
        rows.append(row("<image>?", "red", image=f"{index}.png"))
    _, examples = encoded(family, write_rows(tmp_path, rows))
    processor = oracle.load_processor(tiny_model(family))
    stock = [
        oracle.stock_inputs(processor, each, tmp_path, 1, True)["input_ids"][0].tolist() for each in rows
    ]
    assert [each.ids()[: each.answers[0].start].tolist() for e in examples for each in e.sequences] == stock
