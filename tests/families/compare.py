"""vlmtune's side of a comparison, seen only through the files that a run leaves."""

import json

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import vlmtune
from tests.families.oracle import NUM_FRAMES
from tests.families.tiny import auto_class, tiny_model

QUICK = {"dtype": "float32", "device": "cpu", "num_frames": NUM_FRAMES, "save_strategy": "no"}
# One plain gradient step of size 1 takes exactly the gradient off each weight.
ONE_PLAIN_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [line["loss"] for line in metrics(folder) if "loss" in line]


def saved_tensors(folder):
    adapter = folder / "adapter_model.safetensors"
    return load_file(adapter if adapter.exists() else folder / "model.safetensors")


def train(family, data, output, **settings):
    vlmtune.train(
        **{"model_id": tiny_model(family), "data_path": data, "output_dir": output} | QUICK | settings
    )
    return output


def stock_model(family, run=None):
    if run and not (run / "adapter_config.json").exists():
        return auto_class(family).from_pretrained(run, dtype=torch.float32)
    model = auto_class(family).from_pretrained(tiny_model(family), dtype=torch.float32)
    return PeftModel.from_pretrained(model, run) if run else model


def random_adapter(family, folder):
    """A stock peft model with LoRA on the language model's blocks. B is not zero, so A has a gradient too."""
    model = stock_model(family)
    blocks = set(getattr(model.get_decoder(), "model", model.get_decoder()).layers.modules())
    targets = [
        path for path, module in model.named_modules() if module in blocks and type(module) is torch.nn.Linear
    ]
    experts = [path for path, weight in model.named_parameters() if ".experts." in path]
    torch.manual_seed(1)
    model = get_peft_model(
        model,
        LoraConfig(
            r=8, lora_alpha=16, target_modules=targets, target_parameters=experts, init_lora_weights=False
        ),
    )
    model.save_pretrained(folder)
    return model.eval()


def relative_error(found, expected):
    found, expected = (
        torch.cat([each[name].flatten() for name in sorted(expected)]) for each in (found, expected)
    )
    return ((found - expected).norm() / expected.norm()).item()
