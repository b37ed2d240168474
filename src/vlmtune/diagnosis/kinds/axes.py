"""Dimensions that are lost, stray or in the wrong place, where no single size is at fault."""

from __future__ import annotations

import ast
import re

import torch
from torch import nn

from ..evidence.batches import ROWS
from ..evidence.sizes import PARAMETER, Layout
from ..source import deciding, edits, flow, training
from ..source.syntax import users_code_at
from . import conflicts, dtype
from .conflicts import Conflict
from .deciders import Verdict, layout
from .failure import Failure


def verdict(failure: Failure, operands: list[torch.Tensor], conflict: Conflict | None) -> Verdict | None:
    return (
        _lone_row(failure)
        or _lost_batch(failure, operands, conflict)
        or _of_labels(failure, operands)
        or _stray_axis(failure, operands)
        or _sequence_first(failure)
        or _initial_state(failure)
    )


def layouts(failure: Failure, tensors: list[torch.Tensor]) -> list[tuple[torch.Tensor, Layout]]:
    return [(t, found) for t in tensors if (found := layout(failure.watcher, t, failure.event))]


def _lone_row(failure: Failure) -> Verdict | None:
    batch = failure.watcher.batches.latest
    if not (failure.says("more than 1 value per channel") and batch):
        return None
    call = training.loader(batch.loader)
    is_loader = call is not None and call.name == "DataLoader"
    call, name = (call, "drop_last") if is_loader else (training.arguments(), "dataloader_drop_last")
    why = "This loader gave a batch of one row, of which batch normalisation can take no statistics."
    if not failure.has_run and (setting := training.batch_size(batch.loader)):
        return Verdict(setting, why, "Use larger batches, or LayerNorm.", edits.replace(setting, 2))
    return Verdict(call, why, f"Pass {name}=True.", edits.set_keyword(call, name, True))


def _lost_batch(failure: Failure, operands: list[torch.Tensor], conflict: Conflict | None) -> Verdict | None:
    """A call that took the batch's dimension away, or moved it, perhaps several layers earlier."""
    for turned in filter(None, (found.turned for _, found in layouts(failure, operands))):
        code = users_code_at(turned.event.place) if turned.event.place.is_users else None
        call = code.call("squeeze") if code and turned.event.op == "squeeze" else None
        if call and not call.arguments() and turned.before[:1] == (1,) and turned.event.place.column is None:
            axes = tuple(dim for dim, value in enumerate(turned.before) if value == 1)[1:]
            if axes:
                why = f"This squeeze() was given {list(turned.before)}, and took the batch's dimension too."
                diff = edits.replace(call, f"{call.text[:-1]}{axes if axes[1:] else axes[0]})")
                return Verdict(call, why, "Name the dimensions.", diff)
        if code and conflict and conflict.dim == 0 and turned.before[:1] == (conflict.wanted.value,):
            why = (
                f"This line was given {list(turned.before)}, and left another dimension in the batch's place."
            )
            return Verdict(code, why, "Select or reduce along the sequence, and keep the batch first.")
    return _steps_as_rows(failure, conflict) if conflict and conflict.dim == 0 else None


def _steps_as_rows(failure: Failure, conflict: Conflict) -> Verdict | None:
    """A recurrent layer that took the steps of a batch-first input for its rows."""
    modules = failure.watcher.modules
    layers = [
        module for module in modules.alive() if isinstance(module, nn.RNNBase) and not module.batch_first
    ]
    call = users_code_at(modules.entry(layers[0]).built) if layers else None
    if (
        call is None
        or conflict.given.dim == 0
        or conflict.given.event.op in (ROWS, PARAMETER)
        or conflict.given.parts
    ):
        return None
    why = "This layer takes the sequence as its first dimension, and its input has the batch there."
    return Verdict(call, why, "Pass batch_first=True.", edits.set_keyword(call.call(), "batch_first", True))


def _of_labels(failure: Failure, operands: list[torch.Tensor]) -> Verdict | None:
    """A library's classifier picks its loss by the labels' dtype, and these are not what it took them for."""
    labels = failure.given("labels")
    record = None if labels is None else failure.watcher.ledger.get(labels)
    if labels is None or record is None or failure.place.is_users or not (failure.call and operands):
        return None
    scores, code = operands[0], deciding.users_code(record.dtype_from.place)
    if not re.search("loss|entropy", failure.call.name) or scores.dim() != 2 or len(scores) != len(labels):
        return None
    if labels.dim() == 2 and not labels.is_floating_point():
        why = (
            f"The labels are {list(labels.shape)} integers, and the model takes integers for one class a row."
        )
        diff = dtype.cast_at(failure, labels, "float32")[1] if labels.shape == scores.shape else None
        return Verdict(code, why, "Make them floats if a row has several, or give each row one number.", diff)
    if labels.dim() != 1 or not labels.is_floating_point():
        return None
    if bool((labels == labels.round()).all()):
        why = "The labels are floats, and the model takes floats for several labels a row."
        return Verdict(code, why, "Make them integers.", dtype.cast_at(failure, labels, "int64")[1])
    head = deciding.option(scores.shape[1], "num_labels")
    built = users_code_at(failure.place.module.built) if failure.place.module else None
    built = deciding.config_of(built) or built
    diff = edits.replace(head, 1) or edits.set_keyword(built.call() if built else None, "num_labels", 1)
    return Verdict(
        head or built,
        f"The labels are real numbers, and the head has {scores.shape[1]} outputs.",
        "Pass num_labels=1.",
        diff,
    )


def _stray_axis(failure: Failure, operands: list[torch.Tensor]) -> Verdict | None:
    """Rows that were each made as a batch of one, and then stacked."""
    batch = failure.watcher.batches.latest
    for tensor, found in layouts(failure, failure.model_inputs if not failure.place.is_users else operands):
        is_target = (
            failure.call is not None and failure.call.name in conflicts.CLASS_LOSSES and tensor is operands[1]
        )
        is_odd = tensor.dim() == 5 if tensor.is_floating_point() else tensor.dim() == 3 or is_target
        if is_odd and tensor.shape[1:2] == (1,) and batch and tuple(tensor.shape) in batch.shapes.values():
            code = deciding.users_code(found.sizes[1].event.place)
            makers = (call for call in flow.backward_slice(code, ast.Call) if call.argument("return_tensors"))
            code = next(makers, code)
            why = f"The batch has the shape {list(tensor.shape)}: each row is made here with a leading 1."
            option = code and code.argument("return_tensors")
            diff = (
                edits.replace(option, None) if option else edits.call_on(edits.value_of(code), "squeeze(0)")
            )
            return Verdict(code, why, "Leave that dimension out of the row, as with squeeze(0).", diff)
    return None


def _sequence_first(failure: Failure) -> Verdict | None:
    module = failure.module
    if getattr(module, "batch_first", None) is not False or not re.search(
        "hidden|mask|shape '", failure.message
    ):
        return None
    call = users_code_at(failure.watcher.ledger.made(next(module.parameters())))  # type: ignore[union-attr]
    given = layouts(failure, failure.module_inputs[:1])
    if not (call and given) or given[0][1].event.op in ("permute", "transpose"):
        return None
    why = "This layer takes the sequence as its first dimension, and its input has the batch there."
    return Verdict(call, why, "Pass batch_first=True.", edits.set_keyword(call.call(), "batch_first", True))


def _initial_state(failure: Failure) -> Verdict | None:
    """A recurrent layer's state that does not have the shape which the layer and its input call for."""
    said = re.search(r"Expected hidden\S* size [(\[]([\d, ]+)[)\]], got [(\[]([\d, ]+)", failure.message)
    if said is None:
        return None
    wanted, given = ([int(number) for number in sizes.split(",")] for sizes in said.groups())
    dim = next((dim for dim, pair in enumerate(zip(wanted, given)) if pair[0] != pair[1]), 0)
    states = layouts(failure, [tensor for tensor in failure.module_inputs[1:] if list(tensor.shape) == given])
    size = states[0][1].sizes[dim] if states else None
    code = deciding.users_code(size.event.place) if size else None
    if size is None or code is None:
        return None
    factory, running = code.call("zeros", "randn", "new_zeros"), failure.users_code
    value = factory.argument(None, dim) if factory else None
    if dim == 1 and not (value and running and running.shares_function(code)) and failure.has_run:
        call = (
            training.loader(failure.watcher.batches.latest.loader) if failure.watcher.batches.latest else None
        )
        diff = edits.set_keyword(call, "drop_last", True)
    else:
        own = code.function.node.args.args[1:2] if code.function else []
        rows = (
            f"{own[0].arg}.shape[{int(not getattr(failure.module, 'batch_first', False))}]"
            if own
            else wanted[1]
        )
        diff = edits.replace(value, rows if dim == 1 else wanted[dim])
    what = ("layers times directions", "rows", "features")[dim]
    return Verdict(
        code,
        f"This state is made for {given[dim]} {what}, and there are {wanted[dim]}.",
        f"Give it the shape {wanted}.",
        diff,
    )
