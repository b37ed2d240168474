"""An error, with the call and the operation that its traceback shows to have failed."""

from __future__ import annotations

import traceback
from typing import Any, NamedTuple

import torch

from .. import messages
from ..evidence import hooks, internals
from ..evidence.calls import BACKWARDS
from ..evidence.ledger import tensors_in
from ..evidence.watcher import Watcher
from ..places import Event, Place


class Attempt(NamedTuple):
    name: str
    func: Any
    args: tuple
    kwargs: dict

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self.args) + tensors_in(self.kwargs)


class Failure:
    def __init__(self, error: BaseException, watcher: Watcher) -> None:
        self.error, self.watcher = error, watcher
        self.message = messages.one_line(error, limit=20_000)
        steps = list(traceback.walk_tb(error.__traceback__))
        self.frames = [frame for frame, _ in steps]  # outermost first
        outer = list(traceback.walk_stack(self.frames[0].f_back)) if steps and self.frames[0].f_back else []
        stack = [(frame.f_code, line) for frame, line in [*reversed(steps), *outer]]
        self.place: Place = watcher.places.of(stack, self._innermost_module())
        self.call: Attempt | None = None  # as Python made it
        self.op: Attempt | None = None  # as the kernel received it
        self.in_backward = False
        # Reading the hooks' own frames spares them from holding on to the tensors of errors that are caught.
        for frame in self.frames:
            if frame.f_code.co_filename != hooks.__file__ or "func" not in frame.f_locals:
                continue
            seen = frame.f_locals
            if "operator" in seen:
                self.op = Attempt(seen["operator"].name, seen["func"], seen["args"], seen["kwargs"])
                if seen.get("event"):
                    self.place, self.in_backward = seen["event"].place, seen["event"].backward
            else:
                self.call = Attempt(seen["name"], seen["func"], seen["args"], seen["kwargs"])
        for tensor in self.attempt.tensors if self.attempt else ():
            watcher.ledger.operand(tensor, Event(self.place, "failure", watcher.clock))

    @property
    def attempt(self) -> Attempt | None:
        return self.op or (self.call if self.call and self.call.name not in BACKWARDS else None)

    def _innermost_module(self) -> str | None:
        for frame in reversed(self.frames):
            if internals.torch_frame(frame, "torch.nn.modules.module", "_call_impl"):
                return self.watcher.modules.path_of(frame.f_locals.get("self"))
        return None

    def variables(self, name: str) -> list[Any]:
        """The values of a local variable in the failing frames, innermost first."""
        return [frame.f_locals[name] for frame in reversed(self.frames) if name in frame.f_locals]

    def says(self, *phrases: str) -> bool:
        return any(phrase in self.message for phrase in phrases)
