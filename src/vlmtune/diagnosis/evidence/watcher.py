"""Turns each operation and each call that a program makes into evidence."""

from __future__ import annotations

from collections import deque
from typing import Any, Callable, NamedTuple

import torch

from ..places import CHECKPOINT, Event, Places
from . import internals, values
from .checkpoints import Checkpoints
from .graph import Graph
from .ledger import Ledger, Record, tensors_in
from .lineage import OVERWRITING, SLICING, Lineage
from .modules import Modules
from .ranks import Ranks
from .workers import Workers

BACKWARDS = {"backward", "grad"}
NEEDING_A_LOOK_BEFORE = BACKWARDS | SLICING | OVERWRITING | {"requires_grad_", "requires_grad=", "data="}
NEEDING_A_LOOK_BEFORE |= {"_set_grad_enabled"}
_LEAVING_TORCH = {"item", "tolist", "numpy", "__float__", "__array__"}
_INSPECTING = _LEAVING_TORCH | {"isfinite", "isnan", "isinf", "__format__", "ne", "eq", "__ne__", "__eq__"}
_UNINITIALISED = ("empty", "new_empty", "resize_", "set_", "_efficientzerotensor")
_ONLY_RESHAPING = {"detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "record_stream"}


class Placeholders(NamedTuple):
    """A comparison of token ids with one id, by which a model finds where its media go."""

    event: Event
    token: int
    ids: Any  # a copy
    made: Event  # where that id was put among the ids
    drops: tuple


class Watcher:
    def __init__(self) -> None:
        self.clock = 0
        self.places, self.ledger, self.graph, self.modules = Places(), Ledger(), Graph(), Modules()
        self.lineage = Lineage(self.ledger, self.now)
        self.checkpoints, self.damage = Checkpoints(), values.Damage()
        self.ranks: Ranks | None = None
        self.workers = Workers()
        self.on_divergence: Callable[[], None] = lambda: None
        self.placeholders: deque[Placeholders] = deque(maxlen=6)
        self.added_tokens: deque[tuple[Event, range]] = deque(maxlen=64)
        self.model_calls: deque[int] = deque(maxlen=256)  # the clock at each
        self.writing_through_data = False

    def now(self, op: str) -> Event:
        return Event(self.places.here(self.modules.current), op, self.clock)

    def before_op(self, operator: internals.Operator, args: tuple, kwargs: dict) -> tuple[Event, list, list]:
        self.clock += 1
        event = self.now(operator.name)
        if operator.namespace == "c10d" and self.ranks and self.ranks.note_collective(event, args):
            self.on_divergence()
        node = internals.running_node()
        if node is not None:
            event = self._in_backward(event, node)
        inputs = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        newest = self.graph.note_op(event.place, any(tensor.requires_grad for tensor in inputs))
        written = [
            tensor
            for position, name in operator.written
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name))
        ]
        for tensor in written:
            record, version = self.ledger.operand(tensor, event), internals.version(tensor)
            if record and record.is_parameter:
                self.graph.last_update = self.clock
            if record and version is not None and not self.writing_through_data:
                record.note_write(event, tensor, version, newest)
        return event, inputs, written

    def _in_backward(self, event: Event, node: Any) -> Event:
        number, running = internals.node_number(node), self.graph.running
        if number >= 0:
            self.graph.note_node_run(number)
        elif running and (leaf := self.ledger.get(node.variable) if hasattr(node, "variable") else None):
            leaf.last_gradient = running.number
        recomputing = torch.is_grad_enabled() and event.place.has(CHECKPOINT)
        if running and event.place.same_lines(running.place) and not recomputing:
            return event._replace(place=self.graph.place_of(node) or event.place, backward=True)
        return event

    def after_op(
        self, operator: internals.Operator, args: tuple, before: tuple[Event, list, list], result: Any
    ) -> None:
        event, inputs, written = before
        outputs = written or tensors_in(result)
        newest = internals.next_node_number() - 1
        arrives = event.op == "lift_fresh"  # its operand is the new tensor, made from Python's values
        operands = []
        for tensor in () if arrives else inputs:
            record = self.ledger.operand(tensor, event)
            if record:
                record.note_use(newest)
                operands.append((tensor, record))
        if not event.backward and event.place.has(CHECKPOINT):
            self.checkpoints.note(event, inputs, outputs, self.graph.last_backward_clock)
        if operator.namespace == "c10d":
            return  # its outputs may still be in flight
        readable = not (event.op.startswith(_UNINITIALISED) or event.op in _ONLY_RESHAPING)
        for position, output in enumerate(outputs):
            record, fresh = self.ledger.enter(output, event)
            if record is None or not (fresh or written):
                continue
            own = operands[position :: len(outputs)] if operator.is_foreach else operands
            record.note_use(newest)
            if fresh:
                self._note_new(event, output, record, own)
            if (
                readable
                and output.numel()
                and not (output.is_cuda and torch.cuda.is_current_stream_capturing())
            ):
                self._read_values(event, output, record, own, args, fresh)
                if self.workers.in_worker():
                    self.workers.tell(record, output.dtype)
        if event.op.startswith("_amp_"):
            self.damage.loss_is_scaled = True
        if arrives:
            self.lineage.note_from_python(outputs[0], self.graph.last_backward_clock + 1)
        if event.backward and not self.damage.gradient and hasattr(internals.running_node(), "variable"):
            suspects = (record.bad for tensor, record in operands if record.bad and values.non_finite(tensor))
            self.damage.gradient = next(suspects, None)

    def _note_new(
        self, event: Event, output: torch.Tensor, record: Record, operands: values.Operands
    ) -> None:
        alike = [source for tensor, source in operands if tensor.dtype is output.dtype]
        if alike and not event.op.startswith("new_"):
            record.dtype_from = next((s for s in alike if s.is_parameter), alike[0]).dtype_from
        if not output.is_floating_point():
            record.placeholder = next(
                (source.placeholder for _, source in operands if source.placeholder), None
            )
        if self.lineage.inference and torch.is_inference_mode_enabled():
            record.inference = self.lineage.inference.place

    def _read_values(
        self, event: Event, output: torch.Tensor, record: Record, operands: list, args: tuple, fresh: bool
    ) -> None:
        if output.dtype in values.INTEGERS:
            values.trace_extremes(event, output, record, operands, fresh)
        elif output.dtype in values.FLOATS:
            bad = values.trace_bad_value(event, output, record, operands, args, fresh)
            if bad and not bad.deliberate:
                self.damage.latest = bad
                if record.is_parameter and self.graph.backwards:
                    self.damage.parameter = self.damage.parameter or bad
                if self.ranks and bad.event is event and not self.workers.in_worker():
                    self.ranks.publish("bad", [event.op, [frame[:3] for frame in event.place.frames]])

    def before_call(self, name: str, args: tuple, kwargs: dict) -> torch.Tensor | None:
        if name in BACKWARDS:
            self._start_backward(name, args, kwargs)
        elif name == "_set_grad_enabled":
            if args[0]:
                self.lineage.grad_off = None
            elif torch.is_grad_enabled():
                self.lineage.grad_off = self.lineage.entering("no_grad")
        elif name.startswith("requires_grad"):
            self.lineage.note_requires_grad(
                args[0], args[1] if args[1:] else kwargs.get("requires_grad", True)
            )
        elif name == "data=":
            old, new = self.ledger.get(args[0]), self.ledger.get(args[1])
            if old and new and old is not new:
                new.defined, new.frozen = self.ledger.made(args[0]), old.frozen
                new.is_parameter = isinstance(args[0], torch.nn.Parameter)
                if new.is_parameter and self.graph.backwards and new.bad and not new.bad.deliberate:
                    self.damage.parameter = self.damage.parameter or new.bad
        else:
            return self.lineage.snapshot(tensors_in(args[:1] if name != "where" else args[:0:-1]))
        return None

    def _start_backward(self, name: str, args: tuple, kwargs: dict) -> None:
        keeps = kwargs.get("retain_graph")
        keeps = kwargs.get("create_graph") if keeps is None else keeps
        self.clock += 1
        self.graph.start_backward(self.now(name).place, not keeps, self.clock)
        bad = None
        for loss in tensors_in(args[0]):
            record = self.ledger.get(loss)
            if record and record.bad and values.non_finite(loss):
                # An infinity made by the very last product is a loss scale that is still too high.
                scaled = record.bad.event is record.made and record.made.op == "mul" and not record.bad.is_nan
                bad = bad or (None if scaled else record.bad)
        self.damage.start_backward(bad)

    def after_call(
        self, name: str, args: tuple, kwargs: dict, result: Any, before: torch.Tensor | None
    ) -> None:
        if name in BACKWARDS or name.endswith("="):
            return
        outputs = [args[0]] if name == "__setitem__" else tensors_in(result) if name != "tolist" else []
        if not outputs and name not in _INSPECTING:
            return
        inputs = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        if name in _INSPECTING and inputs:
            record = self.ledger.get(inputs[0])
            if record and record.bad and values.non_finite(inputs[0]):
                if not record.bad.deliberate or inputs[0].numel() == 1:
                    self.damage.inspected = self.damage.inspected or record.bad
                if inputs[0].requires_grad and inputs[0].dim() == 0:
                    self.damage.unused_loss = record.bad
            if name in _LEAVING_TORCH:
                self.lineage.note_escape(name, inputs[0], result)
        if (
            outputs
            and (inputs or name not in ("tensor", "as_tensor", "asarray"))
            and name != "lift_fresh.default"
        ):
            self.lineage.follow(name, inputs, outputs, before)
        if name in ("eq", "__eq__") and len(args) == 2 and outputs:
            self._note_comparison(args[0], args[1], outputs[0])
        elif name in ("cross_entropy", "nll_loss") and len(inputs) > 1:
            self._note_loss(inputs[1], outputs[0], kwargs.get("ignore_index", -100))

    def _note_comparison(self, ids: Any, token: Any, mask: torch.Tensor) -> None:
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int64, torch.int32):
            return
        if isinstance(token, torch.Tensor) and token.numel() == 1 and self.ledger.get(token):
            token = token.item()
        source, record = self.ledger.get(ids), self.ledger.get(mask)
        if (
            isinstance(token, int)
            and source
            and record
            and (copy := self.lineage.snapshot([ids])) is not None
        ):
            made = source.origin(of_lowest=source.low is not None and source.low.value == token)
            record.placeholder = Placeholders(
                self.now("eq"), token, copy, made, self.lineage.marks(ids).drops
            )
            self.placeholders.append(record.placeholder)

    def _note_loss(self, labels: torch.Tensor, loss: torch.Tensor, ignored: int) -> None:
        """A mean over no labels is NaN, through the fault of whatever removed the last label."""
        record, source = self.ledger.get(loss), self.ledger.get(labels)
        if record and record.bad and source and labels.dtype in values.INTEGERS and (labels == ignored).all():
            emptied = [
                drop.event
                for drop in self.lineage.marks(labels).drops
                if (drop.before != ignored).any() and (drop.after == ignored).all()
            ]
            origin = emptied[0] if emptied else source.origin(of_lowest=ignored <= 0)
            record.bad = self.damage.latest = record.bad._replace(no_labels=origin.place)
