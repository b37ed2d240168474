"""The modules that a program has made or called, and their paths in its models."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from ..places import Place


class _Known:
    def __init__(self, reference: weakref.ref) -> None:
        self.reference = reference
        self.path: str | None = None
        self.attached: Place | None = None


class Modules:
    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}  # by id, since a module may be unhashable

    def _entry(self, module: nn.Module) -> _Known:
        key, known = id(module), self._known
        if key not in known:
            known[key] = _Known(weakref.ref(module, lambda _: known.pop(key, None)))
        return known[key]

    def note_call(self, module: nn.Module, caller: str | None) -> str | None:
        """The module's path. A model's parts get theirs when the model is first called."""
        entry = self._entry(module)
        if entry.path is None:
            root = ".".join(filter(None, [caller, type(module).__name__]))
            for name, part in module.named_modules():
                self._entry(part).path = f"{root}.{name}" if name else root
        return entry.path

    def path_of(self, module: Any) -> str | None:
        return self._known[id(module)].path if id(module) in self._known else None

    def note_attached(self, module: nn.Module, place: Place) -> None:
        self._entry(module).attached = place

    def attached(self, module: nn.Module) -> Place | None:
        """The line that last made the module a part of another."""
        return self._entry(module).attached

    def alive(self) -> list[nn.Module]:
        modules = (entry.reference() for entry in list(self._known.values()))
        return [module for module in modules if module is not None]

    def parameters(self) -> list[nn.Parameter]:
        return list({id(p): p for module in self.alive() for p in module.parameters(recurse=False)}.values())

    def name_of(self, tensor: Any) -> str | None:
        """The path of a parameter or buffer."""
        for module in self.alive():
            for name, own in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if own is tensor:
                    return f"{self._entry(module).path or type(module).__name__}.{name}"
        return None
