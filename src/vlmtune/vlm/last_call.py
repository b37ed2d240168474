"""On the plain path, a tower that does not run again for the pixels that it has just seen."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from vlmtune.vlm.language_model import LanguageModel


def remembering_towers(model: LanguageModel) -> dict[torch.nn.Module, Callable[..., Any]]:
    """For `patch_forward`. A tower with an adapter is left out, since that may be switched off between calls."""
    return {
        tower: _LastCall(tower.forward)
        for tower in map(model.network.get_submodule, model.family.tower)
        if not any(isinstance(layer, BaseTunerLayer) for layer in tower.modules())
    }


class _LastCall:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward
        self.given: dict[Any, Any] = {}
        self.result: Any = None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(arguments)) | named
        if given.keys() != self.given.keys() or not all(
            _is_same(given[key], self.given[key]) for key in given
        ):
            self.given, self.result = {}, None  # frees them first
            self.given, self.result = given, self.forward(*arguments, **named)
        return deepcopy(self.result)  # the model may write into it


def _is_same(one: Any, other: Any) -> bool:
    return torch.equal(one, other) if torch.is_tensor(one) and torch.is_tensor(other) else one is other
