"""Checks that have passed, remembered for the same model, settings, device and code."""

import json
import sys
from collections.abc import Collection
from typing import Any

import torch

from vlmtune.fingerprint import code_fingerprint
from vlmtune.media.store import Store
from vlmtune.settings.schema import OutputSettings
from vlmtune.tuning.model import Model
from vlmtune.tuning.sharding import shards_weights

# A smaller model is checked in a moment.
FEWEST_WEIGHTS = 20_000_000
DISK_BYTES = 2**22
LIBRARIES = (
    "torch",
    "torchvision",
    "transformers",
    "tokenizers",
    "peft",
    "bitsandbytes",
    "flash_attn",
    "PIL",
)


def is_remembered(model: Model) -> bool:
    """Ranks that share out the weights must all run a check, and each has a cache of its own."""
    weights = sum(weight.numel() for weight in model.network.parameters())
    return weights >= FEWEST_WEIGHTS and not shards_weights(model.settings)


class PassedCheck:
    def __init__(self, model: Model, facts: object, free_settings: Collection[str] = ()) -> None:
        """`facts` are whatever else decides the outcome."""
        settings = model.settings.model_dump(
            mode="json", exclude={*OutputSettings.model_fields, *free_settings}
        )
        # A program may have put functions of its own in a library's place.
        forwards = {getattr(type(each).forward, "__code__", None) for each in model.network.modules()}
        code = sorted((each.co_filename, each.co_firstlineno) for each in forwards if each)
        versions = [getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES]
        self.key = repr(
            (facts, settings, model.dtype, _hardware(model.device), code, versions, code_fingerprint())
        )
        self.store = Store("checks", DISK_BYTES)

    def recall(self) -> dict[str, Any] | None:
        stored = self.store.get(self.key)
        return json.loads(stored) if stored else None

    def remember(self, **figures: Any) -> None:
        self.store.put(self.key, json.dumps(figures).encode())


def _hardware(device: torch.device) -> object:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return device.type, sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads()
