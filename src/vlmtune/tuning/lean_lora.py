"""LoRA's forward in two products, where peft's makes a float32 copy of the input and two more of the output."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora


def use_lean_lora(model: torch.nn.Module) -> None:
    for module in model.modules():
        is_ordinary = isinstance(module, lora.LoraLayer) and isinstance(module.base_layer, torch.nn.Linear)
        if is_ordinary and not module.lora_variant and module.lora_B["default"].bias is None:  # type: ignore[index, union-attr]
            module.forward = partial(_forward, module)


def lora_a_of(layer: Any) -> torch.Tensor | None:
    """The weight of a lean layer's first product, if its caller may take that product and pass it as `down`."""
    is_lean = getattr(layer.forward, "func", None) is _forward and _is_active(layer)
    takes_input_as_is = is_lean and type(layer.lora_dropout["default"]) is torch.nn.Identity
    return layer.lora_A["default"].weight if takes_input_as_is else None


def _is_active(layer: Any) -> bool:
    return not (layer.disable_adapters or layer.merged) and layer.active_adapters == ["default"]


def _forward(layer: Any, inputs: torch.Tensor, down: torch.Tensor | None = None) -> torch.Tensor:
    if not _is_active(layer):
        return type(layer).forward(layer, inputs)
    rows = inputs.reshape(-1, inputs.shape[-1])
    result = layer.base_layer(rows)
    if down is None:
        # The rank is the first axis throughout: on a CPU, thin products run up to four times faster that way.
        down = layer.lora_A["default"].weight @ layer.lora_dropout["default"](rows).T
    up = layer.lora_B["default"].weight.T.to(result.dtype).contiguous()
    # A plain linear layer keeps nothing of its output for backward, so the update can be added in place.
    add = result.addmm_ if type(layer.base_layer) is torch.nn.Linear else result.addmm
    return add(down.to(result.dtype).T, up, alpha=layer.scaling["default"]).unflatten(0, inputs.shape[:-1])
