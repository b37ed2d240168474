"""Connects a Watcher to torch. Nothing that goes wrong in the Watcher may reach the program."""

from __future__ import annotations

import sys
import threading
import traceback
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any, Callable

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import taps
from ..places import Anchor, Event
from . import calls, internals, operations
from .calls import BACKWARDS, NEEDING_A_LOOK_BEFORE
from .ledger import tensors_in
from .lookups import LOOKUPS, find_bad_index
from .watcher import Watcher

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


class Operations(internals.DispatchMode):
    """Sees every kernel, forward and backward, below autograd."""

    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self.hooks = hooks
        self.operators: dict[int, internals.Operator] = {}  # by id, since an operator hashes slowly

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        hooks, kwargs = self.hooks, kwargs or {}
        operator = self.operators.get(id(func)) or self.operators.setdefault(
            id(func), internals.Operator(func)
        )
        event = None
        with internals.no_function_modes():
            if hooks.thread == threading.get_ident():
                try:
                    event = operations.before(hooks.watcher, operator, args, kwargs, sys._getframe(1))
                except Exception as fault:
                    hooks.note_fault(fault)
            if operator.name in LOOKUPS and not checks_indices_itself(args[0]):
                bad_index = hooks.safely(_find_bad_index_on_device, operator.name, args)
                if bad_index:
                    raise IndexError(f"{operator.name}: {bad_index} (found before the kernel ran)")
            if operator.is_foreach:
                with internals.counting_versions():
                    result = func(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
            if event:
                try:
                    operations.after(hooks.watcher, operator, args, kwargs, event, result)
                except Exception as fault:
                    hooks.note_fault(fault)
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
        hooks, watcher = self.hooks, self.hooks.watcher
        before = None
        if name in NEEDING_A_LOOK_BEFORE:
            before = hooks.safely(calls.before_call, watcher, name, args, kwargs)
        if name in BACKWARDS and watcher.graph.running:
            watcher.anchors.append(Anchor(sys._getframe(), watcher.graph.running.place, None))
        elif watcher.lineage.data_was_taken and name.endswith("_") and tensors_in(args[:1]):
            marks = hooks.safely(watcher.lineage.marks, tensors_in(args[:1])[0])
            watcher.writing_through_data = bool(marks and marks.unversioned)
        try:
            result = func(*args, **kwargs)
        finally:
            watcher.writing_through_data = False
            if name in BACKWARDS:
                watcher.graph.running = watcher.graph.engine_frame = None
                watcher.release(sys._getframe())
        hooks.safely(calls.after_call, watcher, name, args, kwargs, result, before)
        if name in _ROUNDED_OTHERWISE_WHEN_WATCHED:
            hooks.safely(hooks.differentiate_unwatched, result)
        return result


class Hooks(ExitStack):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher
        self.faults: list[str] = []
        self.thread: int | None = threading.get_ident()  # the one that is watched
        self._operations = Operations(self)
        self._running: list[tuple[int, FrameType]] = []  # modules, by id, and the frames that call them
        self._unwatched: tuple[int, Any] | None = None

    def note_fault(self, fault: Exception) -> None:
        """The evidence is poorer for it, and the program none the worse."""
        if len(self.faults) < 10:
            self.faults.append("".join(traceback.format_exception(type(fault), fault, fault.__traceback__)))

    def safely(self, record: Callable, *args: Any) -> Any:
        if self.thread != threading.get_ident():
            return None
        try:
            with internals.no_function_modes(), internals.no_dispatch_modes():
                return record(*args)
        except Exception as fault:
            self.note_fault(fault)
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
        if self.safely(self._enter_module, module, args, sys._getframe(1)):
            guard = internals.no_function_modes()
            guard.__enter__()
            self._unwatched = (id(module), guard)

    def _enter_module(self, module: nn.Module, args: tuple, frame: FrameType) -> bool:
        """Returns whether the module's calls must go unwatched."""
        watcher = self.watcher
        outer = watcher.anchors[-1] if watcher.anchors else None
        place = watcher.places.at(frame, outer)
        if outer is None:
            watcher.damage.inspected = None
            watcher.model_calls.append(watcher.clock)
            inputs = tensors_in([args, internals.keyword_arguments_of_module_call(frame)], depth=4)
            watcher.graph.note_model_inputs(inputs, place)
        watcher.anchors.append(
            Anchor(frame, place, watcher.modules.note_call(module, outer and outer.module))
        )
        self._running.append((id(module), frame))
        if self._unwatched or module.training or not isinstance(module, _FUSED_WHEN_UNWATCHED):
            return False
        return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))

    def _after_module(self, module: nn.Module, args: tuple, output: Any) -> None:
        if self.thread != threading.get_ident():
            return
        if self._unwatched and self._unwatched[0] == id(module):
            self._unwatched[1].__exit__(None, None, None)
            self._unwatched = None
            inputs = [*tensors_in(args), *module.parameters()]
            self.safely(self.watcher.lineage.follow, "forward", inputs, tensors_in(output), None)
        for depth in reversed(range(len(self._running))):
            if self._running[depth][0] == id(module):
                self.watcher.release(self._running[depth][1])
                del self._running[depth:]
                break

    def _on_attach(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self.safely(lambda: self.watcher.modules.note_attached(module, self.watcher.now(name).place))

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


def _library_part(event: Event) -> tuple:
    """The frames inside the library that the user's line called."""
    lines, user = event.place.lines, event.place.user_line()
    return lines[: lines.index(user)] if user else lines
