"""Turns the calls that Python makes into evidence. Above autograd, it shows which results have gradients."""

from __future__ import annotations

from typing import Any

import torch

from . import values
from .ledger import tensors_in
from .lineage import OVERWRITING, SLICING
from .watcher import Placeholders, Watcher

BACKWARDS = {"backward", "grad"}
NEEDING_A_LOOK_BEFORE = BACKWARDS | SLICING | OVERWRITING | {"requires_grad_", "requires_grad=", "data="}
NEEDING_A_LOOK_BEFORE |= {"_set_grad_enabled"}
_LEAVING_TORCH = {"item", "tolist", "numpy", "__float__", "__array__"}
_INSPECTING = _LEAVING_TORCH | {"isfinite", "isnan", "isinf", "__format__", "ne", "eq", "__ne__", "__eq__"}


def before_call(watcher: Watcher, name: str, args: tuple, kwargs: dict) -> torch.Tensor | None:
    if name in BACKWARDS:
        _start_backward(watcher, name, args, kwargs)
    elif name == "_set_grad_enabled":
        if args[0]:
            watcher.lineage.grad_off = None
        elif torch.is_grad_enabled():
            watcher.lineage.grad_off = watcher.lineage.entering("no_grad")
    elif name.startswith("requires_grad"):
        watcher.lineage.note_requires_grad(
            args[0], args[1] if args[1:] else kwargs.get("requires_grad", True)
        )
    elif name == "data=":
        old, new = watcher.ledger.get(args[0]), watcher.ledger.get(args[1])
        if old and new and old is not new:
            new.defined, new.frozen = watcher.ledger.made(args[0]), old.frozen
            new.is_parameter = isinstance(args[0], torch.nn.Parameter)
            if new.is_parameter and watcher.graph.backwards and new.bad and not new.bad.deliberate:
                watcher.damage.parameter = watcher.damage.parameter or new.bad
    else:
        return watcher.lineage.snapshot(tensors_in(args[:1] if name != "where" else args[:0:-1]))
    return None


def _start_backward(watcher: Watcher, name: str, args: tuple, kwargs: dict) -> None:
    keeps = kwargs.get("retain_graph")
    keeps = kwargs.get("create_graph") if keeps is None else keeps
    watcher.clock += 1
    watcher.graph.start_backward(watcher.now(name).place, not keeps, watcher.clock)
    bad = None
    for loss in tensors_in(args[0]):
        record = watcher.ledger.get(loss)
        if record and record.bad and values.non_finite(loss):
            # An infinity made by the very last product is a loss scale that is still too high.
            scaled = record.bad.event is record.made and record.made.op == "mul" and not record.bad.is_nan
            bad = bad or (None if scaled else record.bad)
    watcher.damage.start_backward(bad)


def after_call(
    watcher: Watcher, name: str, args: tuple, kwargs: dict, result: Any, before: torch.Tensor | None
) -> None:
    if name in BACKWARDS or name.endswith("="):
        return
    outputs = [args[0]] if name == "__setitem__" else tensors_in(result) if name != "tolist" else []
    if not outputs and name not in _INSPECTING:
        return
    inputs = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
    if name in _INSPECTING and inputs:
        record = watcher.ledger.get(inputs[0])
        if record and record.bad and values.non_finite(inputs[0]):
            if not record.bad.deliberate or inputs[0].numel() == 1:
                watcher.damage.inspected = watcher.damage.inspected or record.bad
            if inputs[0].requires_grad and inputs[0].dim() == 0:
                watcher.damage.unused_loss = record.bad
        if name in _LEAVING_TORCH:
            watcher.lineage.note_escape(name, inputs[0], result)
    if (
        outputs
        and (inputs or name not in ("tensor", "as_tensor", "asarray"))
        and name != "lift_fresh.default"
    ):
        watcher.lineage.follow(name, inputs, outputs, before)
    if name in ("eq", "__eq__") and len(args) == 2 and outputs:
        _note_comparison(watcher, args[0], args[1], outputs[0])
    elif name in ("cross_entropy", "nll_loss") and len(inputs) > 1:
        _note_loss(watcher, inputs[1], outputs[0], kwargs.get("ignore_index", -100))


def _note_comparison(watcher: Watcher, ids: Any, token: Any, mask: torch.Tensor) -> None:
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int64, torch.int32):
        return
    if isinstance(token, torch.Tensor) and token.numel() == 1 and watcher.ledger.get(token):
        token = token.item()
    source, record = watcher.ledger.get(ids), watcher.ledger.get(mask)
    if isinstance(token, int) and source and record and (copy := watcher.lineage.snapshot([ids])) is not None:
        made = source.origin(of_lowest=source.low is not None and source.low.value == token)
        record.placeholder = Placeholders(
            watcher.now("eq"), token, copy, made, watcher.lineage.marks(ids).drops
        )
        watcher.placeholders.append(record.placeholder)


def _note_loss(watcher: Watcher, labels: torch.Tensor, loss: torch.Tensor, ignored: int) -> None:
    """A mean over no labels is NaN, through the fault of whatever removed the last label."""
    record, source = watcher.ledger.get(loss), watcher.ledger.get(labels)
    if record and record.bad and source and labels.dtype in values.INTEGERS and (labels == ignored).all():
        emptied = [
            drop.event
            for drop in watcher.lineage.marks(labels).drops
            if (drop.before != ignored).any() and (drop.after == ignored).all()
        ]
        origin = emptied[0] if emptied else source.origin(of_lowest=ignored <= 0)
        record.bad = watcher.damage.latest = record.bad._replace(no_labels=origin.place)
