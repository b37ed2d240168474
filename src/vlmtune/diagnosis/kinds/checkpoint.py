"""A checkpointed block that did something else when it was recomputed."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher

from ..evidence import internals
from ..evidence.checkpoints import Step
from ..evidence.ledger import dtype_name
from ..places import CHECKPOINT
from ..report import Report, blame
from .failure import Failure

_FIX = (
    "Make the block do the same both times: no cache, counter or flag that changes between forward and"
    " backward (use_cache=False), and no random numbers from outside torch. Decide such things before the"
    " block and pass them in."
)


def detect(failure: Failure) -> Report | None:
    """An error of any wording in a recomputation, where the first run went through."""
    recomputing = any(
        internals.torch_frame(frame, "torch.utils.checkpoint", "unpack_hook")
        or (
            internals.torch_frame(frame, "torch.utils.checkpoint", "backward")
            and "outputs" not in frame.f_locals
        )
        for frame in failure.frames
    )
    return explain(failure) if recomputing else None


def explain(failure: Failure) -> Report | None:
    runs = failure.watcher.checkpoints
    # Work that only one run does, such as filling a table once, is harmless if no gradient passes through.
    differences = sorted(_differences(runs.first, runs.second), key=lambda difference: not difference[2])
    if not differences:
        return None
    step, cause, _ = differences[0]
    block = runs.first[0].event.place.outside(CHECKPOINT) if runs.first else None
    related = [(block, "checkpointed here"), (failure.place, "noticed here")]
    return blame("checkpoint-recompute", step.event.place, cause, _FIX, related)


def _signature(step: Step) -> tuple:
    """The operation and its lines inside the block, which both runs share."""
    frames = step.event.place.frames
    end = next((depth for depth, frame in enumerate(frames) if frame.role == CHECKPOINT), len(frames))
    return step.event.op, *((frame.file, frame.line) for frame in frames[:end])


def _shapes(step: Step) -> str:
    return ", ".join(f"{dtype_name(dtype)} {list(shape)}" for dtype, shape in step.outputs)


def _differences(first: list[Step], second: list[Step]) -> Iterator[tuple[Step, str, bool]]:
    """Each differing step in order, what differs, and whether that can matter."""
    matcher = SequenceMatcher(
        None, list(map(_signature, first)), list(map(_signature, second)), autojunk=False
    )
    for tag, start, end, start_again, end_again in matcher.get_opcodes():
        before, again = first[start:end], second[start_again:end_again]
        if tag == "equal":
            for one, other in zip(before, again):
                if one.outputs != other.outputs:
                    cause = f"{one.event.op} gave {_shapes(one)} in the forward pass and {_shapes(other)}"
                    yield other, f"{cause} when the block was recomputed.", True
            continue
        for step in again:
            cause = f"{step.event.op} ran here when the block was recomputed, but not in the forward pass."
            yield step, cause, step.differentiable
        for step in before:
            cause = f"{step.event.op} ran here in the forward pass, but not when the block was recomputed."
            yield step, cause, step.differentiable
