"""Finds the live variable that holds a tensor, and the line that stored into that variable.

An assignment is no tensor operation, so no hook sees it. The variable is found among live objects,
and the code object that owns it knows on which line it is assigned.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from .. import bytecode
from ..evidence.ledger import tensors_in
from ..places import LIBRARY, USER, Place, place_in
from .failure import Failure


class Holder(NamedTuple):
    name: str
    tensors: list[torch.Tensor]
    codes: list[CodeType]  # where it may be assigned
    is_attribute: bool
    grows: bool

    def stored_at(self) -> Place | None:
        """The last line that adds to it or, if none does, the last that assigns it."""
        assigned, added = [], []
        for code in self.codes:
            assigning, adding = bytecode.stores(code, self.name, self.is_attribute)
            assigned += [(code, line) for line in assigning]
            added += [(code, line) for line in adding if self.grows]
        found = added or assigned
        return place_in(*found[-1]) if found else None


def _holder(name: str, value: Any, codes: list[CodeType], is_attribute: bool) -> Holder:
    tensors = tensors_in(list(value) if isinstance(value, deque) else value)
    return Holder(name, tensors, codes, is_attribute, isinstance(value, (list, dict, deque)))


def holders(failure: Failure) -> Iterator[Holder]:
    """Attributes of models and of the user's objects, then the variables of the failing frames."""
    role = failure.watcher.places.role
    frames = [frame for frame in failure.frames if role(frame.f_code) in (USER, LIBRARY)]
    user_frames = [frame for frame in frames if role(frame.f_code) == USER]
    variables = [
        (frame, name, value) for frame in user_frames for name, value in list(frame.f_locals.items())
    ]
    objects = {id(module): module for module in failure.watcher.modules.alive()}
    objects.update(
        (id(value), value) for _, _, value in variables if not isinstance(value, (type, ModuleType))
    )
    for owner in objects.values():
        methods = [
            method.__code__
            for base in reversed(type(owner).__mro__)
            for method in vars(base).values()
            if isinstance(method, FunctionType) and role(method.__code__) in (USER, LIBRARY)
        ]
        if methods and hasattr(owner, "__dict__"):
            # A reset or a constructor assigns too, but the step's own assignment is the one wanted.
            methods.sort(
                key=lambda code: not any(word in code.co_name for word in ("init", "reset", "clear"))
            )
            attributes = {**vars(owner), **vars(owner).get("_buffers", {})}
            for name, value in attributes.items():
                if name not in ("_parameters", "_buffers", "_modules"):
                    yield _holder(name, value, [frame.f_code for frame in user_frames] + methods, True)
    for frame, name, value in variables:
        codes = [frame.f_code]
        if frame.f_locals is frame.f_globals:  # a global, which the module's functions may add to
            functions = [item.__code__ for item in frame.f_globals.values() if isinstance(item, FunctionType)]
            codes = [code for code in functions if role(code) == USER and name in code.co_names] + codes
        yield _holder(name, value, codes, False)
