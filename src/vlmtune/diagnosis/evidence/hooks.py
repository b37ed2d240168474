"""Connects a Watcher to torch. Nothing that goes wrong in the Watcher may reach the program."""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Callable

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import taps
from . import internals
from .ledger import tensors_in
from .lookups import LOOKUPS, find_bad_index
from .watcher import BACKWARDS, NEEDING_A_LOOK_BEFORE, Watcher

_VIEW_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_PLAIN_QUERIES = {
    "size",
    "dim",
    "numel",
    "stride",
    "is_contiguous",
    "is_floating_point",
    "__len__",
    "__hash__",
}
# Under any dispatch mode, torch differentiates these by another formula.
_ROUNDED_OTHERWISE_WHEN_WATCHED = {"prod", "cumprod", "det", "linalg_det"}
# Outside training these take a fused path, but only if no function mode is on.
_FUSED_WHEN_UNWATCHED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def checks_indices_itself(tensor: torch.Tensor) -> bool:
    """Elsewhere a bad index is an assertion inside a kernel, which ruins the device for the process."""
    return tensor.device.type == "cpu"


class Operations(internals.TorchDispatchMode):
    """Sees every kernel, forward and backward, below autograd."""

    supports_higher_order_operators = True

    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self.hooks = hooks
        self.operators: dict[Any, internals.Operator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        hooks, kwargs = self.hooks, kwargs or {}
        operator = self.operators.get(func) or self.operators.setdefault(func, internals.Operator(func))
        before = hooks.safely(hooks.watcher.before_op, operator, args, kwargs)
        with internals.no_function_modes():
            if operator.name in LOOKUPS and not checks_indices_itself(args[0]):
                bad_index = hooks.safely(_find_bad_index_on_device, operator.name, args)
                if bad_index:
                    raise IndexError(f"{operator.name}: {bad_index} (found before the kernel ran)")
            if operator.is_foreach:
                with internals.counting_versions():
                    result = func(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
        if before:
            hooks.safely(hooks.watcher.after_op, operator, args, before, result)
        return result


def _find_bad_index_on_device(name: str, args: tuple) -> Any:
    if internals.storage_of(args[0]) is None or (
        args[0].is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return None
    return find_bad_index(name, args)


class Calls(TorchFunctionMode):
    """Sees the calls that Python makes, above autograd, where it shows which results have gradients."""

    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self.hooks = hooks

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if name == "__get__" and attribute not in _VIEW_PROPERTIES:
                return func(*args, **kwargs)
            name = attribute if name == "__get__" else attribute + "="
        elif name in _PLAIN_QUERIES:
            return func(*args, **kwargs)
        safely, watcher = self.hooks.safely, self.hooks.watcher
        before = safely(watcher.before_call, name, args, kwargs) if name in NEEDING_A_LOOK_BEFORE else None
        if name.endswith("_") and args and isinstance(args[0], torch.Tensor):
            marks = safely(watcher.lineage.marks, args[0])
            watcher.writing_through_data = bool(marks and marks.unversioned)
        try:
            result = func(*args, **kwargs)
        finally:
            watcher.writing_through_data = False
            if name in BACKWARDS:
                watcher.graph.running = None
        safely(watcher.after_call, name, args, kwargs, result, before)
        if name in _ROUNDED_OTHERWISE_WHEN_WATCHED:
            safely(self.hooks.differentiate_unwatched, result)
        return result


class Hooks(ExitStack):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher
        self.faults: list[str] = []
        self.watching = True
        self._thread = threading.get_ident()
        self._operations = Operations(self)
        self._unwatched: tuple[int, Any] | None = None

    def safely(self, record: Callable, *args: Any) -> Any:
        if not self.watching or self._thread != threading.get_ident():
            return None
        try:
            with internals.no_function_modes(), internals.no_dispatch_modes():
                return record(*args)
        except Exception as fault:  # the evidence is poorer for it, and the program none the worse
            if len(self.faults) < 10:
                self.faults.append(f"{record.__name__}: {fault!r}")
            return None

    def __enter__(self) -> Hooks:
        hooks = nn.modules.module
        self.enter_context(hooks.register_module_forward_pre_hook(self._before_module))
        self.enter_context(hooks.register_module_forward_hook(self._after_module, always_call=True))
        self.enter_context(hooks.register_module_module_registration_hook(self._on_attach))
        # A GPU's backward pass would run on a thread of its own, without the program's stack.
        self.enter_context(torch.autograd.set_multithreading_enabled(False))
        self.enter_context(taps.after_method(torch.inference_mode, "__enter__", self._on_inference_mode))
        self.enter_context(taps.when_imported("transformers.tokenization_utils_base", self._tap_tokenizers))
        self.enter_context(taps.when_imported(internals.COMPILER, self._stop_compiling))
        for mode in (self._operations, Calls(self)):
            mode.__enter__()
            self.callback(internals.remove_mode, mode)
        return self

    def _stop_compiling(self, compiler: ModuleType) -> None:
        self.enter_context(internals.without_compilation(compiler))

    def differentiate_unwatched(self, result: torch.Tensor) -> None:
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(lambda _: internals.step_aside(self._operations))

    def _before_module(self, module: nn.Module, args: tuple) -> None:
        if self.safely(self._enter_module, module, args):
            guard = internals.no_function_modes()
            guard.__enter__()
            self._unwatched = (id(module), guard)

    def _enter_module(self, module: nn.Module, args: tuple) -> bool:
        watcher = self.watcher
        if not watcher.modules.stack and not watcher.graph.running:
            watcher.damage.inspected = None
            watcher.model_calls.append(watcher.clock)
            inputs = tensors_in([args, internals.keyword_arguments_of_module_call(sys._getframe())], depth=4)
            watcher.graph.note_model_inputs(inputs, watcher.places.here())
        watcher.modules.enter(module)
        if self._unwatched or module.training or not isinstance(module, _FUSED_WHEN_UNWATCHED):
            return False
        return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))

    def _after_module(self, module: nn.Module, args: tuple, output: Any) -> None:
        if self._unwatched and self._unwatched[0] == id(module) and self._thread == threading.get_ident():
            self._unwatched[1].__exit__(None, None, None)
            self._unwatched = None
            inputs = [*tensors_in(args), *module.parameters()]
            self.safely(self.watcher.lineage.follow, "forward", inputs, tensors_in(output), None)
        self.safely(self.watcher.modules.leave, module)

    def _on_attach(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self.safely(lambda: self.watcher.modules.note_attached(module, self.watcher.places.here()))

    def _on_inference_mode(self, context: Any, result: Any) -> None:
        lineage = self.watcher.lineage
        lineage.inference = self.safely(lineage.entering, "inference_mode") or lineage.inference

    def _tap_tokenizers(self, module: ModuleType) -> None:
        def note(tokenizer: Any, added: int) -> None:
            event = self.watcher.now("add_tokens")
            if added and not any(frame.code.co_name == "__init__" for frame in _library_part(event)):
                self.watcher.added_tokens.append((event, range(len(tokenizer) - added, len(tokenizer))))

        tokenizers = getattr(module, "PreTrainedTokenizerBase", object)
        self.enter_context(
            taps.after_method(tokenizers, "add_tokens", lambda *call: self.safely(note, *call))
        )


def _library_part(event: Any) -> tuple:
    """The frames inside the library that the user's line called."""
    lines, user = event.place.lines, event.place.user_line()
    return lines[: lines.index(user)] if user else lines
