"""Generated answers: where they end, how they are scored, and what happens when memory runs out."""

import json
import pickle
import shutil
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vlmtune
from tests.families import compare
from tests.families.rows import IMAGE_ROWS, row, write_rows
from tests.families.tiny import tiny_model
from vlmtune.scores.catalog import SCORES, Case
from vlmtune.scores.text import rouge_l
from vlmtune.tasks import language
from vlmtune.vlm.model import VLM

EXACT = {"dtype": "float32", "device": "cpu"}


def answers(result):
    return [each["answer"] for each in result.predictions]


@pytest.mark.parametrize(("said", "meant"), [("दिन", "दान"), ("ปี", "ปู"), ("q\u0301", "q\u0300")])
def test_words_that_differ_in_a_mark_are_different(said, meant):
    assert (rouge_l(said, meant), rouge_l(meant, meant)) == (0, 1)


@given(st.text("phởéÅがぎ한국 ", min_size=1).filter(str.strip))
def test_composed_and_decomposed_text_score_as_equal(text):
    forms = [
        json.dumps({"dish": unicodedata.normalize(form, text)}, ensure_ascii=False) for form in ("NFC", "NFD")
    ]
    for said, meant in (forms, forms[::-1]):
        names = ("exact_match", "anls", "rouge_l", "bleu", "cer", "valid_json", "field_f1")
        rewards = {name: SCORES[name].reward(Case(said, (meant,))) for name in names}
        assert rewards == pytest.approx(dict.fromkeys(names, 1))


def test_a_cut_answer_is_said_to_be_cut_and_a_whole_one_is_not(tmp_path, command):
    data = write_rows(tmp_path, [row("what is it?", "it is green and blue")])
    run = compare.train(
        "text", data, tmp_path / "run", language_tuning="full", learning_rate=0.01, max_steps=40
    )
    whole, cut = (vlmtune.predict(run, "what is it?", max_new_tokens=limit) for limit in (40, 2))
    assert (whole, whole.finish_reason) == ("it is green and blue", "stop")
    assert whole.startswith(cut) and pickle.loads(pickle.dumps(cut)).finish_reason == "length"
    for limit, answer in ((40, whole), (2, cut)):
        code, output, errors = command("predict", run, "--prompt", "what is it?", "--max_new_tokens", limit)
        assert (code, output, "max_new_tokens" in errors) == (0, f"{answer}\n", answer is cut)
        flags = (
            "--data_path",
            data,
            "--no_base",
            "--max_new_tokens",
            limit,
            "--json",
            tmp_path / f"{limit}.json",
        )
        _, output, errors = command("eval", run, *flags)
        scored = json.loads((tmp_path / f"{limit}.json").read_text())
        assert ("cut_answers" in output) == ("1 of 1 answers were cut" in errors) == (answer is cut)
        assert scored["cut_answers"] == (answer is cut)
        assert scored["predictions"][0]["finish_reason"] == answer.finish_reason
        assert "Before tuning" not in errors
    assert (
        "Before tuning, 1 of 1 answers" in command("eval", run, "--data_path", data, "--max_new_tokens", 1)[2]
    )


def test_an_answer_does_not_depend_on_the_length_of_its_truth(tmp_path, monkeypatch):
    monkeypatch.setattr(language, "PREDICTED_TOKENS", 60)
    data = write_rows(tmp_path, [row("what is it?", "no"), row("what is it?", "it is green and blue")])
    result = vlmtune.evaluate(tiny_model("text"), data, per_device_eval_batch_size=1, **EXACT)
    assert result.scores["cut_answers"] == 1
    assert (
        answers(result)
        == [vlmtune.predict(tiny_model("text"), "what is it?", max_new_tokens=60, **EXACT)] * 2
    )


def test_greedy_ignores_the_options_in_a_models_generation_config(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    file, asked = model / "generation_config.json", {"max_new_tokens": 30} | EXACT
    greedy = vlmtune.predict(model, "what is it?", **asked)
    options = {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "sequence_bias": [[[40], 50.0]]}
    file.write_text(json.dumps(json.loads(file.read_text()) | options))
    assert vlmtune.predict(model, "what is it?", **asked) == greedy


def test_scoring_takes_fewer_rows_at_once_when_memory_runs_out(tmp_path, monkeypatch):
    data, arguments = write_rows(tmp_path, IMAGE_ROWS), VLM.arguments

    def score(room):
        def within_memory(module, batch):
            if max(len(batch.inputs["input_ids"]), batch.work["media"] - 1) > room:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return arguments(module, batch)

        monkeypatch.setattr(VLM, "arguments", within_memory)
        return vlmtune.evaluate(tiny_model(), data, max_new_tokens=3, **EXACT)

    roomy, tight = score(100), score(1)
    assert answers(tight) == answers(roomy) and tight.scores == pytest.approx(roomy.scores, rel=1e-5)
    with pytest.raises(vlmtune.RunError, match=r"ran out of memory on .*data\.json, row 1\. Lower"):
        score(0)
