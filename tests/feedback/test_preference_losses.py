"""Two steps from a tuned adapter, so that the second has a policy that is not its reference, nor the base."""

import math

import pytest
import torch
from torch.nn.functional import logsigmoid

from tests.families import compare, oracle
from tests.families.rows import write_rows
from tests.families.tiny import FAMILIES, tiny_model
from tests.feedback import peers

PAIRS = [
    ("a.png", "what colour is this?", "red", "it is green and blue"),
    ("a.png", "what is this?", "a square, I think", "noise"),
    ("b.png", "is it blue?", "no", "yes"),
]
RATE, BETA = 0.05, 0.2
STEPS = {
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 2,
}


def pair_rows(pairs=PAIRS):
    return [dict(zip(("image", "prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]


def assert_equal_runs(run, start, losses, moved):
    before, after = compare.saved_tensors(start), compare.saved_tensors(run)
    assert compare.losses(run) == pytest.approx(losses, rel=1e-4)
    assert abs(losses[1] / losses[0] - 1) > 1e-4
    assert compare.relative_error({name: after[name] - before[name] for name in after}, moved) < 1e-4


@pytest.fixture
def sides(tmp_path):
    data = write_rows(tmp_path, pair_rows())
    model, processor = (
        compare.random_adapter("idefics3", tmp_path / "start"),
        oracle.load_processor(tiny_model()),
    )
    answers = [(image, question, pair[side]) for side in (0, 1) for image, question, *pair in PAIRS]
    return data, model, processor, peers.batch_of(processor, tmp_path, answers)


def ours(data, **settings):
    start = data.with_name("start")
    settings = {"task": "preference", "lora_weight_path": start, "beta": BETA} | STEPS | settings
    return compare.train("idefics3", data, data.with_name("run"), **settings), start


@pytest.mark.parametrize(
    ("loss_type", "theirs"),
    [
        ("sigmoid", {"loss_type": ["sigmoid"]}),
        ("hinge", {"loss_type": ["hinge"]}),
        ("ipo", {"loss_type": ["ipo"]}),
        ("mpo", {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}),
    ],
)
def test_losses_with_a_reference_are_trls(sides, tmp_path, loss_type, theirs):
    data, model, processor, batch = sides
    trainer = peers.trainer_of("DPO", model, processor, tmp_path, beta=BETA, **theirs)
    expected = peers.descend(model, lambda _: trainer.compute_loss(trainer.model, dict(batch)), 2, RATE)
    assert_equal_runs(*ours(data, loss_type=loss_type, max_tokens_per_pass=60), *expected)


@pytest.mark.parametrize("loss_type", ["simpo", "orpo"])
def test_losses_without_a_reference_are_their_papers(sides, loss_type):
    data, model, _, batch = sides

    def loss(_):
        sums, lengths = peers.logprobs(model, batch)
        good, bad = (sums / lengths).chunk(2)
        if loss_type == "simpo":
            return -logsigmoid(BETA * (good - bad) - 0.5).mean()
        odds = [mean.exp() / (1 - mean.exp()) for mean in (good, bad)]
        return -sums[:3].sum() / lengths[:3].sum() - BETA * logsigmoid((odds[0] / odds[1]).log()).mean()

    assert_equal_runs(*ours(data, loss_type=loss_type), *peers.descend(model, loss, 2, RATE))


def test_kto_is_trls(sides, tmp_path):
    _, model, processor, _ = sides
    # The answers share tokens, so that what is learnt on one row shows on the other and the drift is above 0.
    answers = [("a.png", "what is this?", "red and blue"), ("b.png", "is it blue?", "red and green")]
    rows = [{"image": i, "prompt": q, "completion": a, "label": i == "a.png"} for i, q, a in answers]
    crossed = peers.batch_of(
        processor, tmp_path, [(*answers[0][:2], answers[1][2]), (*answers[1][:2], answers[0][2])]
    )
    batch = peers.batch_of(processor, tmp_path, answers) | {"label": torch.tensor([True, False])}
    batch |= {f"KL_{name}": crossed[name] for name in ("input_ids", "attention_mask", "completion_mask")}
    weights = {"desirable_weight": 3.0, "undesirable_weight": 0.5}
    trainer = peers.trainer_of("KTO", model, processor, tmp_path, beta=BETA, **weights)
    expected = peers.descend(model, lambda _: trainer.compute_loss(trainer.model, dict(batch)), 2, RATE)
    run, start = ours(write_rows(tmp_path, rows), **weights)
    assert_equal_runs(run, start, *expected)
    assert compare.metrics(run)[1]["kl"] > 1e-2


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(f, marks=() if f in ("qwen2_5_vl", "mllama") else pytest.mark.exhaustive)
        for f in FAMILIES
    ],
)
def test_each_family_starts_at_its_reference_and_trains_alike_on_both_paths(family, tmp_path):
    rows = [{"prompt": "say red", "chosen": "red", "rejected": "blue, I think"}]
    if family != "text":
        rows += [
            *pair_rows(PAIRS[:1]),
            {"image": "a.png", "rejected_images": ["c.png"], "prompt": "this?", "chosen": "red"},
        ]
    if FAMILIES[family][2]:
        rows.append({"video": "one.mp4", "prompt": "which way?", "chosen": "left", "rejected": "right"})
    settings = {"task": "preference", "language_tuning": "full", **STEPS}
    settings["learning_rate"] = 0.002 if family == "gemma4" else 0.02  # its loss rises at the higher rate
    settings |= {} if family == "text" else {"projector_tuning": "full"}
    data = write_rows(tmp_path, rows)
    fast, plain = (compare.train(family, data, tmp_path / str(f), fast=f, **settings) for f in (True, False))
    assert compare.losses(fast)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert compare.losses(fast) == pytest.approx(compare.losses(plain), abs=1e-5)
    assert compare.losses(fast)[1] < math.log(2) - 1e-3
    torch.testing.assert_close(compare.saved_tensors(fast), compare.saved_tensors(plain), atol=1e-5, rtol=0)
