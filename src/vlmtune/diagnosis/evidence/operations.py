"""Turns each kernel that runs, forward or backward, into evidence. This is the doctor's inner loop."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from ..places import Event
from . import internals, values
from .internals import Operator
from .ledger import Record, tensors_in
from .watcher import Watcher

_UNINITIALISED = ("empty", "new_empty", "resize_", "set_", "_efficientzerotensor")
_ONLY_RESHAPING = {"detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "record_stream"}


def before(watcher: Watcher, operator: Operator, args: tuple, kwargs: dict, frame: FrameType) -> Event | None:
    """Returns the operation's event, or None if there is nothing to learn from its result."""
    watcher.clock += 1
    graph, running = watcher.graph, watcher.graph.running
    if running and frame is graph.engine_frame:
        place = running.place
    else:
        place = watcher.places.at(frame, watcher.anchors[-1] if watcher.anchors else None)
        if running and place is running.place:
            graph.engine_frame = frame
    if operator.namespace == "c10d":
        if watcher.ranks and watcher.ranks.note_collective(Event(place, operator.name, watcher.clock), args):
            watcher.on_divergence()
        return None  # its results may still be in flight
    node, backward = internals.running_node(), False
    if node is not None and running:
        number = internals.node_number(node)
        if number >= 0:
            graph.note_node_run(number)
        elif hasattr(node, "variable"):
            _note_gradient(watcher, node.variable, args, running.number)
        recomputing = place.in_checkpoint and torch.is_grad_enabled()
        backward = place is running.place or (not recomputing and place.same_lines(running.place))
        if backward:
            place = graph.place_of_number(number) or place
    newest = graph.note_op(place, args)
    if operator.is_view and (backward or not place.in_checkpoint):
        return None
    event = Event(place, operator.name, watcher.clock, backward)
    for tensor in _written(operator, args, kwargs) if operator.written else ():
        record, version = watcher.ledger.operand(tensor, event), internals.version(tensor)
        if record and record.is_parameter:
            graph.last_update, watcher.lineage.cut_since_update = watcher.clock, False
        if record and version is not None and not watcher.writing_through_data:
            record.note_write(event, tensor, version, newest)
    return event


def _written(operator: Operator, args: tuple, kwargs: dict) -> list[torch.Tensor]:
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in operator.written])


def _note_gradient(watcher: Watcher, leaf: torch.Tensor, args: tuple, backward: int) -> None:
    record = watcher.ledger.get(leaf)
    if record:
        record.last_gradient = backward
    if watcher.damage.latest and not watcher.damage.gradient:
        for gradient in tensors_in(args):
            record = watcher.ledger.get(gradient)
            if record and record.bad and values.non_finite(gradient):
                watcher.damage.gradient = record.bad


def _operands(watcher: Watcher, inputs: list[torch.Tensor], event: Event) -> values.Operands:
    newest = internals.next_node_number() - 1
    operands = []
    for tensor in inputs:
        record = watcher.ledger.operand(tensor, event)
        if record:
            record.note_use(newest)
            operands.append((tensor, record))
    return operands


def after(watcher: Watcher, operator: Operator, args: tuple, kwargs: dict, event: Event, result: Any) -> None:
    if (
        event.backward
        and not operator.written
        and type(result) is torch.Tensor
        and not torch.is_grad_enabled()
    ):
        # Of a healthy gradient, only the memory is of interest.
        if watcher.ledger.enter(result, event)[0] is None or not _is_readable(result, event):
            return
        if not values.non_finite(result):
            return
    inputs = tensors_in((args, kwargs) if kwargs else args)
    outputs = _written(operator, args, kwargs) if operator.written else tensors_in(result)
    arrives = event.op == "lift_fresh"  # its operand is the new tensor, made from Python's values
    operands = [] if arrives else _operands(watcher, inputs, event)
    if event.place.in_checkpoint and not event.backward:
        watcher.checkpoints.note(event, inputs, outputs, watcher.graph.last_backward_clock)
    for position, output in enumerate(outputs):
        record, _ = watcher.ledger.enter(output, event)
        if record is None or not (record.made is event or operator.written):
            continue
        own = operands[position :: len(outputs)] if operator.is_foreach else operands
        if record.made is event:
            _note_new(watcher, event, output, record, own)
        if _is_readable(output, event):
            _read_values(watcher, event, output, record, own, args)
    if arrives:
        watcher.lineage.note_from_python(outputs[0], watcher.graph.last_backward_clock + 1)
    elif event.op == "_amp_foreach_non_finite_check_and_unscale_":
        watcher.damage.loss_is_scaled = True


def _is_readable(output: torch.Tensor, event: Event) -> bool:
    if event.op.startswith(_UNINITIALISED) or event.op in _ONLY_RESHAPING or not output.numel():
        return False
    return not (output.is_cuda and torch.cuda.is_current_stream_capturing())


def _note_new(
    watcher: Watcher, event: Event, output: torch.Tensor, record: Record, operands: values.Operands
) -> None:
    record.note_use(internals.next_node_number() - 1)
    dtype = output.dtype
    for tensor, source in () if event.op.startswith("new_") else operands:
        if tensor.dtype is dtype and (source.is_parameter or record.dtype_from is event):
            record.dtype_from = source.dtype_from
        if source.placeholder and not dtype.is_floating_point:
            record.placeholder = record.placeholder or source.placeholder
    if watcher.lineage.inference and torch.is_inference_mode_enabled():
        record.inference = watcher.lineage.inference.place


def _read_values(
    watcher: Watcher,
    event: Event,
    output: torch.Tensor,
    record: Record,
    operands: values.Operands,
    args: tuple,
) -> None:
    fresh, in_worker = record.made is event, watcher.workers.in_worker()
    if output.dtype in values.FLOATS:
        bad = values.trace_bad_value(event, output, record, operands, args, fresh)
        if bad and not bad.deliberate:
            watcher.damage.latest = bad
            if record.is_parameter and watcher.graph.backwards:
                watcher.damage.parameter = watcher.damage.parameter or bad
            if watcher.ranks and bad.event is event and not in_worker:
                watcher.ranks.publish("bad", [event.op, [frame[:3] for frame in event.place.frames]])
    elif output.dtype in values.INTEGERS:
        values.trace_extremes(event, output, record, operands, fresh)
    if in_worker:
        watcher.workers.tell(record, output.dtype)
