"""`predict` over files and folders, and `Predictor`."""

import csv
import io
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlmtune
from tests.families.rows import row, write_rows
from tests.families.tiny import tiny_model
from vlmtune.data.sample import Sample
from vlmtune.data.spreadsheet_text import guarded, unguarded
from vlmtune.media.sources import ImageSource
from vlmtune.vlm.model import VLM
from vlmtune.vlm.tower import Tower
from vlmtune.workflows.answer_file import AnswerFile
from vlmtune.workflows.predicting import batches_by_media

EXACT = {"dtype": "float32", "device": "cpu"}
QUESTION = "what colour is this?"
COLOURS = {"a.png": "red", "b.png": "=blue", "c.png": "it is green"}
SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "blue"]},
        "sides": {"type": "integer", "minimum": 3, "maximum": 9},
    },
    "required": ["colour", "sides"],
    "additionalProperties": False,
}


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    data = write_rows(
        folder, [row(f"<image>\n{QUESTION}", said, image=name) for name, said in COLOURS.items()]
    )
    tuning = {"language_tuning": "full", "projector_tuning": "full", "learning_rate": 0.01, "max_steps": 60}
    settings = {
        "system_prompt": "Be brief.",
        "save_strategy": "no",
        "image_folder": folder,
        **tuning,
        **EXACT,
    }
    return vlmtune.train(
        model_id=tiny_model(), data_path=data, output_dir=folder / "run", **settings
    ).output_dir


@pytest.fixture
def pictures(run, tmp_path):
    (folder := tmp_path / "new").mkdir()
    for name in COLOURS:
        shutil.copy(run.parent / name, folder)
    return folder


@pytest.fixture(scope="module")
def untrained():
    return vlmtune.Predictor(tiny_model(), max_new_tokens=6, **EXACT)


def test_batched_answers_equal_single_ones_and_stock_ones(untrained, run, monkeypatch):
    paths = [run.parent / name for name in COLOURS]
    rows = [
        {"image": path, "question": text} for path in paths for text in (QUESTION, "and now, what is this?")
    ]
    rows += [{"images": paths[:2], "question": "is <image> like <image>?"}, {"question": "say red"}]
    ways, generate = [], VLM.generate
    monkeypatch.setattr(VLM, "generate", lambda vlm, *given: ways.append(vlm.fast) or generate(vlm, *given))
    batched = untrained.predict_many(rows)
    single = [untrained.predict(each["question"], each.get("image") or each.get("images")) for each in rows]
    assert batched == single and len(set(single)) > 2 and ways[:2] == [True, False]
    assert [each.confidence for each in batched] == pytest.approx(
        [each.confidence for each in single], rel=1e-3
    )

    model, processor = (
        kind.from_pretrained(tiny_model()) for kind in (AutoModelForImageTextToText, AutoProcessor)
    )
    chat = [
        {
            "role": "user",
            "content": [{"type": "image", "path": str(paths[0])}, {"type": "text", "text": QUESTION}],
        }
    ]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    stock = model.generate(
        **inputs, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert processor.decode(stock.sequences[0, -6:], skip_special_tokens=True).strip() == single[0]
    assert single[0].confidence == pytest.approx(
        torch.cat(stock.logits).softmax(-1).amax(-1).min().item(), rel=1e-3
    )
    assert untrained.predict(chat) == single[0]


def test_scattered_questions_run_the_tower_once_and_come_back_in_order(run, pictures, command, monkeypatch):
    rows = [{"image": str(pictures / name), "question": QUESTION} for _ in range(4) for name in COLOURS]
    predictor, expected = vlmtune.Predictor(run), [*COLOURS.values()] * 4
    seen, one_call = [], Tower._run

    def counted(tower, call, entries):
        seen.extend(each.item.key for each in call if each.cacheable)
        return one_call(tower, call, entries)

    monkeypatch.setattr(Tower, "_run", counted)
    assert predictor.predict_many(rows, per_device_eval_batch_size=3) == expected and len(seen) == 3
    shutil.copy(pictures / "c.png", pictures / "a.png")
    assert predictor.predict_many(rows[:2]) == [COLOURS["c.png"], COLOURS["b.png"]]

    shutil.copy(run.parent / "a.png", pictures)
    (data := pictures.with_suffix(".json")).write_text(json.dumps(rows))
    asked = "predict", run, "--data_path", data, "--per_device_eval_batch_size", 3
    assert [json.loads(line)["answer"] for line in command(*asked)[1].splitlines()] == expected
    command(*asked, "--output_file", out := data.with_suffix(".jsonl"))
    assert [each["answer"] for each in lines(out)] == expected


@given(st.lists(st.sampled_from(["", "a", "b", "c"])), st.integers(1, 5))
def test_batches_are_full_and_hold_each_row_once(names, size):
    rows = dict(enumerate(Sample("f", 1, (), (ImageSource(name),) if name else ()) for name in names))
    batches = list(batches_by_media(rows, size))
    order = [place for batch in batches for place in batch]
    assert sorted(order) == list(rows) and all(len(batch) == size for batch in batches[:-1])
    runs = [name for name, _ in groupby(names[place] for place in order) if name]
    assert len(runs) == len(set(runs))


def test_a_predictor_asks_as_the_run_was_trained(run, tmp_path):
    predictor, path = vlmtune.Predictor(run), run.parent / "c.png"
    forms = [path, str(path), path.read_bytes(), Image.open(path)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda picture: predictor.predict(images=picture), forms))
    answers += predictor.predict_many({"image": picture} for picture in forms)
    answers += [vlmtune.predict(vlmtune.merge(run, tmp_path / "merged"), images=[forms[-1]])]
    kept = pickle.loads(pickle.dumps(answers[0]))
    assert answers == ["it is green"] * 9 and kept.finish_reason == "stop" and kept.confidence > 0.5
    assert predictor.predict(images=path, max_new_tokens=1).finish_reason == "length"
    assert QUESTION in (tmp_path / "merged/README.md").read_text()


def test_a_bad_row_raises_unless_it_is_skipped(run, untrained):
    rows = [{"image": run.parent / name} for name in ("a.png", "gone.png", "c.png")]
    with pytest.raises(vlmtune.InputError, match=r"row 2: .*gone\.png"):
        vlmtune.Predictor(run).predict_many(rows)
    answers = vlmtune.Predictor(run, on_bad_row="skip").predict_many([*rows, 7])
    assert answers == ["red", "", "it is green", ""] and "gone.png" in answers[1].error
    for call, said in (
        (lambda: untrained.predict(images=rows[0]["image"]), "No question"),
        (lambda: untrained.predict("what?", images=[7]), "given as int"),
        (lambda: untrained.predict("what?", top_p=2), "top_p cannot be"),
        (lambda: untrained.predict("what?", dtype="float16"), "cannot be set for one call"),
        (lambda: untrained.predict("what?", json_schema={"total": "number"}), "no `type`"),
        (lambda: untrained.predict("what?", json_schema={"type": "text"}), "Invalid type"),
        (lambda: untrained.predict("what?", json_schema="absent.json"), "No such file"),
    ):
        with pytest.raises(vlmtune.InputError, match=said):
            call()


def test_sampling_follows_its_seed(untrained):
    def sample(**settings):
        return untrained.predict("say red", **settings)

    assert sample(temperature=1, seed=1) == sample(temperature=1, seed=1) != sample(temperature=1, seed=2)
    assert sample(temperature=1) != sample(temperature=1)
    assert sample(top_k=1, temperature=5) == sample() != sample(top_p=0.99, seed=1)


def test_a_model_that_knows_no_json_follows_a_schema(untrained, run, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    answers = untrained.predict_many(
        ["say red", "why?"] * 3, json_schema=SCHEMA, temperature=1, seed=0, max_new_tokens=200
    )
    answers += [untrained.predict("why?", run.parent / "a.png", json_schema=file, max_new_tokens=200)]
    scored = vlmtune.evaluate(run, run.parent / "data.json", base=False, json_schema=file)
    for answer in [*answers, *(each["answer"] for each in scored.predictions)]:
        found = json.loads(answer)
        assert (
            list(found) == ["colour", "sides"]
            and found["colour"] in ("red", "blue")
            and 3 <= found["sides"] <= 9
        )
    assert {each.finish_reason for each in answers} == {"stop"}


def test_a_folder_is_labelled_past_a_bad_picture_and_again_once_it_is_mended(run, pictures, command):
    (pictures / "ab.png").write_bytes(b"no picture")
    out = pictures / "answers.jsonl"
    code, _, errors = command("predict", run, "--data_path", pictures, "--output_file", out)
    found = lines(out)
    assert code == 1 and "ab.png" in errors and "ab.png" in found[1]["error"]
    assert [each["answer"] for each in found] == ["red", "", "=blue", "it is green"]
    assert found[0] | {"confidence": 1} == {
        **{"row": 1, "images": [str(pictures / "a.png")], "videos": [], "question": QUESTION},
        **{"answer": "red", "finish_reason": "stop", "confidence": 1},
    }

    out.write_text(out.read_text().replace('"red"', '"corrected"'))
    for name in ("ab.png", "0.png"):
        shutil.copy(pictures / "c.png", pictures / name)
    code, _, errors = command("predict", run, "--data_path", pictures, "--output_file", out)
    assert code == 0 and "3 of the 5 rows are already answered" in errors
    assert [(each["row"], each["answer"]) for each in lines(out)] == list(
        enumerate(["it is green", "corrected", "it is green", "=blue", "it is green"], 1)
    )


def test_an_interrupted_job_goes_on_where_it_stopped(run, pictures, tmp_path, command, monkeypatch):
    asked, generate = [], VLM.generate

    def until_interrupted(vlm, prompts, sampling):
        asked.extend(each.sample.row for each in prompts)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return generate(vlm, prompts, sampling)

    monkeypatch.setattr(VLM, "generate", until_interrupted)
    out = tmp_path / "out.jsonl"
    arguments = (
        "predict",
        run,
        "--data_path",
        pictures,
        "--output_file",
        out,
        "--per_device_eval_batch_size",
        1,
    )
    assert command(*arguments)[0] == 1 and len(lines(out)) == 1
    assert command(*arguments)[0] == 0 and asked == [1, 2, 2, 3]
    assert [each["answer"] for each in lines(out)] == list(COLOURS.values())


def test_a_table_keeps_its_columns_runs_no_formula_and_trains(run, pictures, tmp_path, command):
    (data := pictures / "rows.csv").write_text(
        "id,image,note,answer\n007,b.png,=1+1,old\nx,a.png,-5,\ny,gone.png,é,\n"
    )
    out = tmp_path / "out.csv"
    assert command("predict", run, "--data_path", data, "--output_file", out, "--on_bad_row", "skip")[0] == 0
    table = list(csv.DictReader(io.StringIO(out.read_text("utf-8-sig"))))
    assert [[each[name] for name in ("id", "note", "answer", "input_answer")] for each in table] == [
        ["007", "'=1+1", "'=blue", "old"],
        ["x", "-5", "red", ""],
        ["y", "é", "", ""],
    ]
    _, output, _ = command("convert", out)
    assert [[turn["content"] for turn in json.loads(line)["messages"]] for line in output.splitlines()] == [
        [f"<image>{QUESTION}", "=blue"],
        [f"<image>{QUESTION}", "red"],
    ]


def test_a_dialogue_comes_out_as_training_data(run, pictures, tmp_path, command):
    dialogue = row(
        "what is <image>?", "noise", "and now?", "unseen", image="a.png", system_prompt="Be kind.", id=5
    )
    (data := pictures / "rows.jsonl").write_text(json.dumps(dialogue))
    code, output, _ = command("predict", run, "--data_path", data)
    line = json.loads(output)
    assert code == 0 and (line["id"], line["input_answer"]) == (5, "unseen")
    (out := tmp_path / "out.jsonl").write_text(json.dumps(line | {"answer": "unseen"}))
    assert command("convert", out)[:2] == command("convert", data)[:2]


def test_no_other_file_is_written_over_and_no_two_models_are_mixed(run, pictures, tmp_path, command):
    def predict(out, *flags, model=run):
        return command("predict", model, "--data_path", pictures, "--output_file", out, *flags)

    out = tmp_path / "out.jsonl"
    assert predict(out)[0] == 0
    (tmp_path / "mine.csv").write_text("name,price\ntea,2\n")
    (tmp_path / "mine.jsonl").write_text("my notes")
    for file, flags, model, said in (
        (out, ["--prompt", "why?"], run, "other questions"),
        (out, ["--prompt", QUESTION], tiny_model(), "another model"),
        (out, ["--temperature", 1], run, "other settings"),
        (tmp_path / "mine.csv", [], run, "columns"),
        (tmp_path / "mine.jsonl", [], run, "line 1"),
        (run / "metrics.jsonl", [], run, "a file of a run"),
    ):
        before = file.read_bytes()
        code, _, errors = predict(file, *flags, model=model)
        assert code == 2 and said in errors and file.read_bytes() == before
    assert "--data_path" in command("predict", run, "--image", pictures)[2]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_file_that_is_cut_at_any_byte_is_completed(tmp_path, suffix):
    texts = ['a "b",\nç\u2028', "=字", "c"]

    def complete(file):
        empty = {"images": [], "videos": [], "question": "why?", "answer": None, "finish_reason": None}
        answers = AnswerFile(
            str(file), [{"row": n, **empty, "confidence": None, "id": "é"} for n in (1, 2, 3)]
        )
        with answers.opened("model"):
            answers.add(
                {n: {"answer": texts[n], "finish_reason": "stop", "confidence": 0.5} for n in answers.pending}
            )
        return file.read_bytes()

    whole = complete(file := tmp_path / f"out.{suffix}")
    # A table's header is never cut: it is in the file before the file has its name.
    for size in range(whole.index(b"\n") + 1 if suffix == "csv" else 0, len(whole)):
        file.write_bytes(whole[:size])
        assert complete(file).rstrip() == whole.rstrip(), size


@given(st.text("'=+-@ \t1a"))
def test_a_guarded_cell_is_no_formula_and_reads_back(text):
    cell = guarded(text)
    assert unguarded(cell) == text
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) or cell[1:].isdigit()
