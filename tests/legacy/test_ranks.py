"""Two real ranks: the recipe of Phi3V-Finetuning's scripts, and the sharding engines against one process."""

import json

import pytest

from tests.families.compare import QUICK, losses, saved_tensors
from tests.legacy.runs import train
from tests.parallel.ranks import Run

pytest.importorskip("deepspeed")

ZERO2 = {"bf16": {"enabled": "auto"}, "train_batch_size": "auto", "zero_optimization": {"stage": 2}}


def test_phi3v_trains_its_last_five_mlps_with_qlora_under_zero2(checkpoints, data, tmp_path):
    pytest.importorskip("bitsandbytes")
    (tmp_path / "zero2.json").write_text(json.dumps(ZERO2))
    recipe = {
        "model_id": checkpoints["phi3v"],
        "data_path": data["phi3v"],
        "deepspeed_config": tmp_path / "zero2.json",
        "quantization": True,
        "gradient_checkpointing": True,
        "disable_flash_attn2": True,
        "num_lora_modules": 10,
        "lora_namespan_exclude": "['self_attn', 'lm_head']",
        "lora_rank": 8,
        "per_device_train_batch_size": 3,
        "learning_rate": 0.02,
        "max_steps": 6,
    }
    run = Run(tmp_path / "run", 2, recipe).succeeded()
    assert losses(run)[-1] < 0.9 * losses(run)[0]
    assert {name.partition(".lora_")[0].partition(".layers.")[2] for name in saved_tensors(run)} == {
        f"{layer}.mlp.{name}" for layer in range(1, 6) for name in ("gate_up_proj", "down_proj")
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.parametrize("name", ["mpt", "phi3v", "mplug-owl", "qwen-vl"])
def test_sharded_ranks_train_as_one_process(name, engine, checkpoints, data, tmp_path):
    settings = {
        "model_id": checkpoints[name],
        "data_path": data[name],
        "max_steps": 2,
        "learning_rate": 0.002,
    }
    if name == "mpt":
        settings |= {"task": "denoise", "data_path": data["texts"], "language_tuning": "full"}
    else:
        settings |= {"vision_tuning": "full"}
    run = Run(tmp_path / "run", 2, QUICK | settings | {"parallel": engine, "ddp_timeout": 120}).succeeded()
    alone = train(tmp_path / "alone", per_device_train_batch_size=16, **settings)
    assert losses(run) == pytest.approx(alone, rel=1e-4)
    assert saved_tensors(run).keys() == saved_tensors(tmp_path / "alone").keys()
