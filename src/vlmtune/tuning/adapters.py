"""Adapters in peft's format: written for stock peft to load, and read whichever version named their modules."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, load_peft_weights
from safetensors.torch import save_file

from vlmtune.findings import Finding, InputError
from vlmtune.tuning.loading import explained
from vlmtune.tuning.parts import is_lora

PREFIX = "base_model.model."
# Levels of nesting that transformers has added, moved or removed between versions.
WRAPPERS = {"model", "language_model", "text_model", "vision_model", "base_layer"}


def saved_name(parameter: str) -> str:
    name = parameter.replace(".lora_magnitude_vector.default.weight", ".lora_magnitude_vector")
    return re.sub(r"(\.lora_[AB])\.default", r"\1", name)


def _essence(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


class _Names:
    """Find a model's name for something that an adapter names in an older way."""

    def __init__(self, names: dict[str, str]) -> None:
        self.exact = names
        self.similar = defaultdict(list)
        for name, meant in names.items():
            self.similar[_essence(name)].append(meant)

    def find(self, name: str) -> str | None:
        similar = self.similar.get(_essence(name), [])
        return self.exact.get(name) or (similar[0] if len(similar) == 1 else None)


@dataclass
class Adapter:
    source: str
    config: Any
    tensors: dict[str, torch.Tensor]

    @classmethod
    def read(cls, source: str) -> "Adapter":
        with explained(source, "adapter"):
            config = PeftConfig.from_pretrained(source)
            if not isinstance(config, LoraConfig):
                raise ValueError(f"it is of type {config.peft_type.value}, not LoRA")
            tensors = load_peft_weights(source, device="cpu")
        # Old versions of peft saved a fully tuned module twice, and tables that are now computed.
        kept = {
            name: t for name, t in tensors.items() if not re.search(r"\.original_module\.|\.inv_freq$", name)
        }
        plain = {re.sub(r"\.modules_to_save(\.default)?", "", name): tensor for name, tensor in kept.items()}
        return cls(source, config, {saved_name(name.removeprefix(PREFIX)): t for name, t in plain.items()})

    def targets(self, model: Any) -> list[str]:
        paths = _Names({path: path for path, _ in model.named_modules()})
        found = {name: paths.find(name.partition(".lora_")[0]) for name in self.tensors if is_lora(name)}
        self._refuse(
            [name for name, path in found.items() if path is None], "belong to no layer of this model"
        )
        return list(dict.fromkeys(path for path in found.values() if path))

    def config_for(self, targets: list[str]) -> Any:
        config = copy.deepcopy(self.config)
        config.target_modules, config.inference_mode, config.init_lora_weights = set(targets), False, True
        config.modules_to_save = config.exclude_modules = config.layers_to_transform = (
            config.layers_pattern
        ) = None
        return config

    def load_into(self, model: Any) -> set[str]:
        """Copy every tensor into `model`, which already has its LoRA layers. Returns their names there."""
        state = model.state_dict()
        names = _Names({saved_name(name): name for name in state})
        found = {name: names.find(name) or "" for name in self.tensors}
        self._refuse([name for name, own in found.items() if not own], "belong to no layer of this model")
        misfits = [name for name, own in found.items() if state[own].shape != self.tensors[name].shape]
        self._refuse(misfits, "have another shape in this model")
        factors = [name for name in self.tensors if re.search(r"\.lora_[AB]\.", name)]
        pairs = {name: (name.replace("_B.", "_A."), name.replace("_A.", "_B.")) for name in factors}
        self._refuse(
            [n for n in factors if n.endswith("weight") and not set(pairs[n]) <= set(found)],
            "lack their pair",
        )
        with torch.no_grad():
            for name, own in found.items():
                state[own].copy_(self.tensors[name])
        return set(found.values())

    def _refuse(self, names: list[str], problem: str) -> None:
        if names:
            message = (
                f"{len(names)} of the adapter's {len(self.tensors)} tensors {problem}, such as {names[0]}."
            )
            fix = "Name the model that the adapter was trained on with --model_id."
            raise InputError(Finding("adapter-mismatch", message, fix, file=self.source))


def adapter_contents(model: Any, changed: Collection[str]) -> tuple[list[str], list[str]]:
    """The names of the tensors to save, and the modules that peft must replace whole to take them."""
    state = model.state_dict(keep_vars=True)
    # By identity, so that a head tied to changed embeddings is saved with them.
    changed_tensors = {id(state[name]) for name in changed}
    names = {name for name, tensor in state.items() if is_lora(name) or id(tensor) in changed_tensors}
    whole = list(_whole_modules(model, "", names))
    inside = tuple(f"{path}." for path in whole)
    return [name for name in state if name in names or name.startswith(inside)], whole


def _whole_modules(module: torch.nn.Module, path: str, names: set[str]) -> Iterator[str]:
    own = [f"{path}.{name}" for name, _ in module.named_parameters(recurse=False)]
    inside = [f"{path}.{name}" for name, _ in module.named_parameters()]
    if (
        own
        and all(name in names and not is_lora(name) for name in inside)
        and not path.endswith("base_layer")
    ):
        yield path
        return
    for name, child in module.named_children():
        yield from _whole_modules(child, f"{path}.{name}".lstrip("."), names)


def save_adapter(
    model: Any, tensors: dict[str, torch.Tensor], whole: list[str], base: str, folder: Path
) -> None:
    config = copy.deepcopy(model.peft_config["default"])
    config.base_model_name_or_path, config.modules_to_save, config.inference_mode = base, whole or None, True
    config.save_pretrained(str(folder))
    # Cloned because safetensors refuses tensors that share memory, as tied embeddings do.
    named = {
        PREFIX + saved_name(name): t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()
    }
    save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})
