"""Families that take the plain path or need a test of their own, against the stock processor and model."""

import re

import pytest
import torch
from peft import PeftModel
from PIL import Image

import vlmtune
from tests.families import compare, current, oracle
from tests.families.rows import IMAGE_ROWS, TEXT_ROWS, VIDEO_ROWS, row, write_rows
from tests.families.tiny import tiny_model

ONE_QUESTION = [IMAGE_ROWS[0], IMAGE_ROWS[1], row("<image><OD>", "red<loc_1>", image="b.png")]


def own_labels_loss(model, processor, rows, folder):
    """With the labels that these two families' guides make."""
    total, count = 0, 0
    for each in rows:
        question, answer = (turn["value"].removeprefix("<image>").strip() for turn in each["conversations"])
        picture = Image.open(folder / each["image"])
        if model.config.is_encoder_decoder:
            inputs = processor(images=[picture], text=[question], return_tensors="pt")
            inputs["labels"] = torch.tensor(
                [[*processor.tokenizer.encode(answer), processor.tokenizer.eos_token_id]]
            )
        else:
            inputs = processor(
                images=[picture], text=[f"<image>{question}"], suffix=[answer], return_tensors="pt"
            )
        tokens = (inputs["labels"] != -100).sum()
        total, count = total + model(**inputs).loss * tokens, count + tokens
    return total / count


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("paligemma", "florence2") else pytest.mark.exhaustive)
        for name in current.PLAIN | current.HEAVY
    ],
)
def test_stock_peft_loads_the_adapter_and_finds_the_same_loss_and_gradient(family, tmp_path):
    _, end, takes_video = (current.PLAIN | current.HEAVY)[family]
    has_template = family not in ("paligemma", "florence2")
    rows = [*IMAGE_ROWS[2:4], *TEXT_ROWS, *VIDEO_ROWS[:1] * takes_video] if has_template else ONE_QUESTION
    data, step = write_rows(tmp_path, rows), compare.ONE_PLAIN_STEP
    first = compare.train(family, data, tmp_path / "first", **step)
    second = compare.train(family, data, tmp_path / "second", lora_weight_path=first, **step)

    model = PeftModel.from_pretrained(compare.stock_model(family), first, is_trainable=True).eval()
    processor = oracle.load_processor(tiny_model(family))
    arguments = (model, processor, rows, tmp_path)
    loss = oracle.served_loss(*arguments, end) if has_template else own_labels_loss(*arguments)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    assert compare.losses(second) == pytest.approx([loss.item()], rel=1e-5)
    before, after = compare.saved_tensors(first), compare.saved_tensors(second)

    def by_layer(tensors):
        return {
            re.split(r"layers\.|model\.", name)[-1].replace(".default", "") + str("encoder" in name): t
            for name, t in tensors.items()
        }

    expected = by_layer(dict(zip(trained, gradients, strict=True)))
    assert len(expected) == len(after)
    assert (
        compare.relative_error(by_layer({name: before[name] - after[name] for name in after}), expected)
        < 1e-4
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["paligemma", "florence2"])
def test_a_model_with_no_template_learns_and_answers(family, tmp_path):
    rows = [
        row("<image>what is this", "red<loc_1>", image="a.png"),
        row("<image>colour", "blue", image="b.png"),
    ]
    settings = {"language_tuning": "full", "learning_rate": 0.01, "max_steps": 30}
    run = compare.train(family, write_rows(tmp_path, rows), tmp_path / "run", **settings)
    assert vlmtune.evaluate(run, tmp_path / "data.json", max_new_tokens=12).scores["exact_match"] == 1
    assert vlmtune.predict(run, "what is this", tmp_path / "a.png", max_new_tokens=12) == "red<loc_1>"


def test_what_a_model_cannot_take_is_refused_with_the_reason(tmp_path):
    for family, bad, reason in [
        ("paligemma", IMAGE_ROWS[3], "one question and one answer"),
        ("florence2", row("<image><image>", "no", image=["a.png", "b.png"]), "one picture"),
        ("molmo2", VIDEO_ROWS[2], "no other media beside a video"),
    ]:
        result = vlmtune.check(
            model_id=tiny_model(family), data_path=write_rows(tmp_path, [bad]), **compare.QUICK
        )
        assert not result.ok and any(reason in each.message for each in result.findings)
