"""Which classes read a checkpoint. The Auto classes are left alone: they have an `mpt` of their own."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

_PACKAGES = {
    "mpt": "mpt",
    "mplug-owl": "mplug_owl",
    "phi3_v": "phi3v",
    "qwen": "qwen_vl",
    "tubedetr": "tubedetr",
}


@dataclass(frozen=True)
class Architecture:
    """Three classes, each with `from_pretrained` and `save_pretrained`."""

    config_class: Any
    model_class: Any
    processor_class: Any


def find(model_type: str) -> Architecture | None:
    """The classes for a config's `model_type`, or None if it is left to transformers."""
    package = _PACKAGES.get(model_type)
    return import_module(f"{__package__}.{package}").ARCHITECTURE if package else None
