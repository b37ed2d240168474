"""The operations of each checkpointed block, in its first run and in its recomputation."""

from __future__ import annotations

import sys
import weakref
from typing import Any, NamedTuple

import torch

from ..places import Event
from . import internals


class Step(NamedTuple):
    event: Event
    outputs: tuple[tuple[torch.dtype, torch.Size], ...]
    differentiable: bool


class Checkpoints:
    def __init__(self) -> None:
        self._first_runs: weakref.WeakKeyDictionary[Any, list[Step]] = weakref.WeakKeyDictionary()
        self._recomputing: tuple[weakref.ref, int] | None = None
        self.first: list[Step] = []
        self.second: list[Step] = []

    def note(
        self, event: Event, inputs: list[torch.Tensor], outputs: list[torch.Tensor], backward: int
    ) -> None:
        # Saving tensors detaches them, and autocast casts a weight only once: neither is the block's doing.
        if event.op == "detach" or (event.op == "_to_copy" and isinstance(inputs[0], torch.nn.Parameter)):
            return
        shapes = tuple((output.dtype, output.shape) for output in outputs)
        step = Step(event, shapes, any(tensor.requires_grad for tensor in inputs))
        for block, again in internals.checkpoint_runs(sys._getframe()):
            if not again:
                self._first_runs.setdefault(block, []).append(step)
                continue
            if self._recomputing != (weakref.ref(block), backward):
                self._recomputing = (weakref.ref(block), backward)
                self.first, self.second = self._first_runs.get(block, []), []
            self.second.append(step)
            break
