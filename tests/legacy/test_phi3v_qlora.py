"""The recipe that Phi3V-Finetuning's scripts run, by its own flags."""

import json
import subprocess
import sys

import pytest

from tests.families.compare import losses, saved_tensors
from vlmtune.cli.main import main

pytest.importorskip("bitsandbytes")

ZERO2 = {"bf16": {"enabled": "auto"}, "train_batch_size": "auto", "zero_optimization": {"stage": 2}}


def recipe(checkpoints, data, run):
    return [
        *(
            "train",
            "--model_id",
            checkpoints["phi3v"],
            "--data_path",
            str(data["phi3v"]),
            "--output_dir",
            str(run),
        ),
        *("--quantization", "--gradient_checkpointing", "--disable_flash_attn2", "--lora_rank", "8"),
        *("--num_lora_modules", "10", "--lora_namespan_exclude", "['self_attn', 'lm_head']"),
        *("--per_device_train_batch_size", "3", "--learning_rate", "0.02", "--max_steps", "8"),
    ]


def assert_the_last_five_mlps_learned(run):
    assert sum(losses(run)[-2:]) < 0.9 * sum(losses(run)[:2])
    layers = {
        name.partition(".lora_")[0].removeprefix("base_model.model.model.layers.")
        for name in saved_tensors(run)
    }
    assert layers == {
        f"{layer}.mlp.{name}" for layer in range(1, 6) for name in ("gate_up_proj", "down_proj")
    }


def test_in_one_process(checkpoints, data, tmp_path):
    assert main(recipe(checkpoints, data, tmp_path)) == 0
    assert_the_last_five_mlps_learned(tmp_path)


@pytest.mark.exhaustive
def test_on_two_ranks_under_zero2(checkpoints, data, tmp_path):
    pytest.importorskip("deepspeed")
    (tmp_path / "zero2.json").write_text(json.dumps(ZERO2))
    ranks = ["--nproc", "2", "--deepspeed_config", str(tmp_path / "zero2.json")]
    command = [sys.executable, "-m", "vlmtune", *recipe(checkpoints, data, tmp_path / "run"), *ranks]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=580)
    assert finished.returncode == 0, finished.stderr[-4000:]
    assert_the_last_five_mlps_learned(tmp_path / "run")
