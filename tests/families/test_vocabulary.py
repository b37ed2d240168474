"""Tokens that a user adds, and special tokens that belong in answers."""

import shutil

import pytest
import torch
from peft import PeftModel

import vlmtune
from tests.families import compare, oracle
from tests.families.rows import row, write_rows
from tests.families.tiny import FAMILIES, tiny_model
from vlmtune.vlm.preprocessor import Preprocessor

ROWS = [row("what is this", "<tick>"), row("the colour", "<cross><tick>")]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("text", {}),  # its head shares the embeddings' weight
        pytest.param("qwen3_vl", {}, marks=pytest.mark.exhaustive),
        pytest.param(
            "qwen3_vl", {"language_tuning": "full", "learning_rate": 0.005}, marks=pytest.mark.exhaustive
        ),
        pytest.param("qwen3_vl", {"q_lora": True}, marks=pytest.mark.exhaustive),
        pytest.param("gemma4", {}, marks=pytest.mark.exhaustive),  # it has a second table
    ],
)
def test_added_tokens_are_learnt_saved_and_served(family, settings, tmp_path):
    data = write_rows(tmp_path, ROWS)
    settings = {"add_tokens": ["<tick>", "<cross>"], "max_steps": 30, "learning_rate": 0.02} | settings
    run = compare.train(family, data, tmp_path / "run", **settings)
    scores = vlmtune.evaluate(run, data, max_new_tokens=4).scores
    merged = vlmtune.merge(run, tmp_path / "merged")
    assert scores["exact_match"] == 1
    assert vlmtune.predict(merged, "the colour", max_new_tokens=4) == "<cross><tick>"

    processor = oracle.load_processor(run)
    tokenizer = getattr(processor, "tokenizer", processor)
    assert len(tokenizer.encode("<cross><tick>", add_special_tokens=False)) == 2
    models = [compare.stock_model(family, merged)]
    if (run / "adapter_config.json").exists() and not settings.get("q_lora"):
        base = compare.stock_model(family)
        base.resize_token_embeddings(len(tokenizer))
        models.append(PeftModel.from_pretrained(base, run))
        assert max(tensor.numel() for tensor in compare.saved_tensors(run).values()) < 2000  # no whole table
    if settings.get("q_lora"):  # it is merged into the unquantised weights
        scores = vlmtune.evaluate(run, data, max_new_tokens=4, q_lora=False).scores
    for model in models:
        with torch.no_grad():
            loss = oracle.served_loss(model, processor, ROWS, tmp_path, FAMILIES[family][1])
        assert loss.item() == pytest.approx(scores["loss"], rel=1e-3, abs=1e-5)


def test_a_document_models_tags_are_text_and_its_other_special_tokens_are_not(tmp_path):
    folder = shutil.copytree(tiny_model("idefics3"), tmp_path / "model")
    processor, tags = (
        oracle.load_processor(folder),
        ["<doctag>", "</doctag>", "<section_header_level_1>", "<nl>"],
    )
    processor.tokenizer.add_tokens(tags, special_tokens=True)
    processor.save_pretrained(folder)
    control = Preprocessor(vlmtune.Settings(model_id=folder), None).control_tokens
    assert control.isdisjoint(tags)
    assert {
        "<end_of_utterance>",
        "<|im_start|>",
        "<fake_token_around_image>",
        "<row_1_col_1>",
        "</s>",
    } <= control
