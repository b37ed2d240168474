"""GRPO: its loss against TRL's on the same completions, its rewards, and what it says of them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import vlmtune
from tests.families import compare, oracle
from tests.families.rows import row, write_rows
from tests.families.tiny import FAMILIES, tiny_model
from tests.feedback import peers
from tests.processes import flags
from vlmtune.scores.rewards import REWARDS
from vlmtune.tasks.grpo.stalls import FLAT_STEPS, StallWatch

FILE = Path(__file__).with_name("rewards.py")
ROWS = [
    {"image": image, "prompt": question, "number": number}
    for number, (image, question) in enumerate(
        [("a.png", "what?"), ("b.png", "which?"), ("c.png", "red or blue?")], 1
    )
]
SIZE, LENGTH, RATE = 4, 6, 0.5
GRPO = {
    "task": "grpo",
    "num_generations": SIZE,
    "max_completion_length": LENGTH,
    "reward_funcs": f"{FILE}:thirds",
}
STEPS = {
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 2,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One token in ten ends an answer, so that completions differ in length."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("ending") / "model")
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token_id": list(range(30, 300, 8))}))
    return folder


def trl_inputs(processor, folder, call, stops, options):
    rows = [ROWS[number - 1] for number in call["rows"]]
    messages = [oracle.messages_of(row(f"<image>{each['prompt']}")) for each in rows]
    texts = [processor.apply_chat_template(each, add_generation_prompt=True) for each in messages]
    images = [[Image.open(folder / each["image"])] for each in rows]
    special = not texts[0].startswith(processor.tokenizer.bos_token)
    batch = dict(
        processor(
            text=texts,
            images=images,
            add_special_tokens=special,
            padding=True,
            padding_side="left",
            return_tensors="pt",
        )
    )
    ids = torch.tensor([each + [0] * (LENGTH - len(each)) for each in call["ids"]])
    counted = [
        len(e) * (e[-1] in stops or not options.get("mask_truncated_completions")) for e in call["ids"]
    ]
    mask = (torch.arange(LENGTH) < torch.tensor(counted)[:, None]).long()
    rewards = np.array(call["rewards"], dtype=float).reshape(-1, SIZE)
    scale = {
        "group": np.nanstd(rewards, 1, ddof=1)[:, None],
        "batch": np.nanstd(rewards, ddof=1),
        "none": 1 - 1e-4,
    }
    advantages = (rewards - np.nanmean(rewards, 1)[:, None]) / (
        scale[options.get("scale_rewards", "group")] + 1e-4
    )
    return {
        "prompt_ids": batch.pop("input_ids"),
        "prompt_mask": batch.pop("attention_mask"),
        "completion_ids": ids,
        "completion_mask": mask,
        "advantages": torch.tensor(advantages).flatten().nan_to_num().float(),
        "num_items_in_batch": mask.sum(),
        "num_images": [1] * len(rows),
    } | batch


@torch.no_grad()
def token_logprobs(model, inputs, temperature):
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    mask = torch.cat([inputs["prompt_mask"], torch.ones_like(inputs["completion_ids"])], 1)
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel")}
    logits = model(input_ids=ids, attention_mask=mask, **pixels).logits[:, -LENGTH - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(2, inputs["completion_ids"][..., None])[..., 0]


CLIPPED = {"num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.03}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "grpo", "beta": 0.5, "temperature": 0.7, "scale_rewards": "batch"}, {}),
        ({"loss_type": "dr_grpo"}, {"scale_rewards": "none"}),
        ({"mask_truncated_completions": True, **CLIPPED}, {}),
        (
            {"loss_type": "gspo", "beta": 0.1, **CLIPPED},
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        ),
    ],
)
def test_losses_and_updates_are_trls(model, tmp_path, monkeypatch, ours, theirs):
    monkeypatch.setenv("REWARD_LOG", str(tmp_path / "calls"))
    data, start, options = write_rows(tmp_path, ROWS), tmp_path / "start", ours | theirs
    policy, reference = (compare.random_adapter("idefics3", start) for _ in range(2))
    settings = (
        GRPO
        | STEPS
        | ours
        | {"reward_funcs": f"{FILE}:recorded", "model_id": model, "max_tokens_per_pass": 50}
    )
    run = compare.train("idefics3", data, tmp_path / "run", lora_weight_path=start, **settings)

    repeats, temperature = options.get("num_iterations", 1), options.get("temperature", 1)
    calls = list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))[-2 // repeats :]
    processor, stops = (
        oracle.load_processor(model),
        json.loads((run / "generation_config.json").read_text())["eos_token_id"],
    )
    sizes = {
        "num_generations": SIZE,
        "max_completion_length": LENGTH,
        "per_device_train_batch_size": 3 * SIZE,
    }
    trainer = peers.trainer_of("GRPO", policy, processor, tmp_path, **sizes, **options)

    def loss(step):
        inputs = trl_inputs(processor, tmp_path, calls[step // repeats], stops, options)
        inputs["ref_per_token_logps"] = token_logprobs(reference, inputs, temperature)
        if repeats > 1:
            inputs["old_per_token_logps"] = inputs["ref_per_token_logps"]
        return trainer.compute_loss(trainer.model, inputs)

    losses, moved = peers.descend(policy, loss, 2, RATE)
    before, after, events = compare.saved_tensors(start), compare.saved_tensors(run), compare.metrics(run)
    assert compare.losses(run) == pytest.approx(losses, abs=1e-5)
    assert compare.relative_error({name: after[name] - before[name] for name in after}, moved) < 1e-4
    assert len({len(ids) for ids in calls[0]["ids"]}) > 1 and None in calls[0]["rewards"]
    assert events[1].get("clip_ratio", 1) > 0 and events[1].get("kl", 1) > 0
    rewards = np.array(calls[0]["rewards"], dtype=float)
    assert (events[0]["reward"], events[0]["reward_std"]) == pytest.approx(
        (np.nanmean(rewards), np.nanstd(rewards, ddof=1))
    )
    assert calls[0]["completions"][0][0]["role"] == "assistant"
    assert calls[0]["prompts"][0][0]["content"][0] == {"type": "image"}


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f == "qwen3_vl" else pytest.mark.exhaustive) for f in FAMILIES]
)
def test_each_family_trains_alike_on_both_paths(family, tmp_path):
    rows = [{"prompt": "say red"}, *ROWS[:1] * (family != "text")]
    data = write_rows(tmp_path, rows + [{"video": "one.mp4", "prompt": "which way?"}] * FAMILIES[family][2])
    # In these two a large step magnifies rounding: sdpa and eager attention also drift apart.
    settings = GRPO | STEPS | {"learning_rate": RATE / 10 if family in ("gemma4", "qwen3_5_moe") else RATE}
    fast, plain = (compare.train(family, data, tmp_path / str(f), fast=f, **settings) for f in (True, False))
    assert [each["reward"] for each in compare.metrics(fast)] == [
        each["reward"] for each in compare.metrics(plain)
    ]
    assert compare.relative_error(compare.saved_tensors(fast), compare.saved_tensors(plain)) < 1e-5


@pytest.mark.parametrize(
    ("name", "severity", "words"),
    [
        ("raises", "error", ["data.json, row ", "TypeError", "rewards.py, line", "float(each)"]),
        ("not_a_number", "error", ["data.json, row ", "returned nan"]),
        ("too_few", "error", ["1 values for 4 completions"]),
        ("constant", "warning", ["Every reward is 0", "3 groups"]),
        ("absent", "error", ["no function 'absent'", "thirds"]),
    ],
)
def test_the_check_tries_each_reward(model, tmp_path, name, severity, words):
    settings = GRPO | compare.QUICK | {"reward_funcs": [f"{FILE}:widths", f"{FILE}:{name}"]}
    [finding] = vlmtune.check(model_id=model, data_path=write_rows(tmp_path, ROWS), **settings).findings
    assert finding.severity == severity and all(word in f"{finding.message} {finding.fix}" for word in words)


def test_equal_rewards_cost_no_pass_and_are_explained_while_the_run_goes_on(tmp_path, capsys):
    settings = GRPO | {"reward_funcs": f"{FILE}:constant", "max_steps": 5}
    run = compare.train("idefics3", write_rows(tmp_path, ROWS), tmp_path / "run", **settings)
    assert "tokens_computed" not in json.loads((run / "summary.json").read_text())["work"]
    assert "Raise max_completion_length" in " ".join(
        capsys.readouterr().err.partition("Step 5: for 5 steps")[2].split()
    )


def test_a_reward_that_fails_in_mid_run_is_named_and_the_run_resumes_exactly(
    model, tmp_path, monkeypatch, command
):
    settings = GRPO | STEPS | compare.QUICK | {"model_id": model, "data_path": write_rows(tmp_path, ROWS)}
    settings |= {"reward_funcs": f"{FILE}:fails_later", "max_steps": 4, "num_iterations": 2, "beta": 0.1}
    settings |= {"save_strategy": "steps", "save_steps": 1}
    whole, run = vlmtune.train(output_dir=tmp_path / "whole", **settings).output_dir, tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setenv("REWARD_FAILS", "1")
        code, _, errors = command("train", *flags(output_dir=run, **settings))
    said = " ".join(errors.split())
    assert code == 1 and "Traceback" not in said and "checkpoint-2 holds" in said
    assert "row 3, the reward fails_later" in said and 'raise KeyError("a later fault")' in said
    for gone in ((), (4,)):  # the second time between two steps on the same completions
        for step in gone:
            shutil.rmtree(run / f"checkpoint-{step}")
        vlmtune.train(output_dir=run, resume=True, **settings)
        assert compare.losses(run) == compare.losses(whole)
        torch.testing.assert_close(compare.saved_tensors(run), compare.saved_tensors(whole), atol=0, rtol=0)


def test_held_out_rewards_are_of_the_served_answers_and_eval_repeats_them(model, tmp_path):
    held_out = write_rows(tmp_path, [ROWS[2] | {"solution": "red"}], "held.json")
    data = write_rows(tmp_path, [each | {"solution": "blue"} for each in ROWS[:2]])
    settings = (
        GRPO | STEPS | {"reward_funcs": [f"{FILE}:thirds", "edit_similarity"], "reward_weights": [1, 2]}
    )
    run = compare.train(
        "idefics3", data, tmp_path / "run", model_id=model, eval_data_path=held_out, **settings
    )
    summary, scored = json.loads((run / "summary.json").read_text()), vlmtune.evaluate(run)
    after = summary["after"]
    assert after["reward"] == pytest.approx(after["rewards/thirds"] + 2 * after["rewards/edit_similarity"])
    assert (scored.base["reward"], scored.scores["reward"]) == (summary["before"]["reward"], after["reward"])
    answer = vlmtune.predict(run, ROWS[2]["prompt"], images=[tmp_path / "c.png"], max_new_tokens=LENGTH)
    assert scored.predictions[0]["answer"] == answer
    report, shown = (
        (run / "report.html").read_text(),
        json.loads((run / "completions.json").read_text())["rows"][0],
    )
    assert shown["best"]["reward"] > shown["worst"]["reward"]
    assert f"best, {shown['best']['reward']:.4f}" in report and "Tokens a completion" in report


@pytest.mark.parametrize(
    ("name", "completion", "truth", "reward"),
    [
        ("exact_match", "<think>blue?</think> <answer> Red. </answer>", "red", 1),
        ("exact_match", "so \\boxed{B}", "<answer>B</answer>", 1),
        ("exact_match", "not red", "red", 0),
        ("number", "3 rows of 400 make 1,200.", "1200", 1),
        ("number", "\\boxed{\\frac{1}{4}}", "0.25", 1),
        ("number", "it is -3", "3", 0),
        ("number", "1/0", "1", 0),
        ("number", "none", "0", 0),
        ("format", "<think>hm</think>\n<answer>3</answer>", "", 1),
        ("format", "<answer>3</answer>", "", 0),
        ("format", "<think>a</think><answer>3</answer><answer>4</answer>", "", 0),
        ("field_f1", '{"a": 1, "b": 2}', '{"a": 1, "b": 3}', 0.5),
        ("edit_similarity", "kitten", "sitting", 4 / 7),
    ],
)
def test_built_in_rewards(name, completion, truth, reward):
    assert REWARDS[name](completion, truth) == pytest.approx(reward)


@pytest.mark.parametrize("slope", [-0.01, 0.01])
def test_a_reward_that_does_not_rise_is_pointed_out(slope):
    watch, figures = StallWatch(), {"frac_reward_zero_std": 0, "frac_cut": 0}
    said = [watch.after(figures | {"reward": slope * step}, np.zeros(2), ["a"]) for step in range(FLAT_STEPS)]
    assert any(said) == (slope < 0)
