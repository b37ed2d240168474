"""A NaN or an infinity that reached the loss, a gradient or a parameter."""

from __future__ import annotations

import re

from ..evidence import values
from ..evidence.values import BadValue
from ..evidence.watcher import Watcher
from ..places import Frame, Place
from ..report import Report, blame
from .failure import Failure

_ABOUT_NUMBERS = re.compile(r"(?i)\bnans?\b|\binf\b|finite|diverg|overflow|explod|blew up")
_EPSILON = "Keep its input away from zero: clamp it, or add a small epsilon."
_FIXES = {
    (
        "sqrt",
        "rsqrt",
        "log",
        "log2",
        "log10",
        "log1p",
        "pow",
        "linalg_vector_norm",
        "std",
        "reciprocal",
    ): _EPSILON,
    (
        "div",
        "div_",
        "addcdiv_",
    ): "Keep the divisor away from zero: clamp it, or add an epsilon that its dtype can hold.",
    ("exp", "exp_", "expm1"): "Subtract the maximum first, or use logsumexp, softplus or log_softmax.",
    ("acos", "asin", "atanh"): "Clamp its input to just inside -1 and 1.",
    ("mean", "var"): "Skip the term when it has too few elements.",
}
_GENERAL_FIX = (
    "Guard this operation against those inputs. If they are merely huge, compute in float32 or bfloat16,"
    " lower the learning rate or clip the gradients."
)


def explain(failure: Failure) -> Report | None:
    damage = failure.watcher.damage
    bad = _in_operands(failure) or damage.inspected or damage.gradient or damage.lasting()
    bad = bad or (damage.latest if failure.says("returned nan values") else None)
    return _report(bad, failure.watcher, failure.place) if bad else None


def detect(failure: Failure) -> Report | None:
    """A script's own check for divergence can say anything, and so can a kernel that was fed NaN."""
    if failure.attempt:
        about_values = failure.says("between 0 and 1", "positive-definite", "converge", ">= 0", "probabilit")
        about_values = about_values or bool(_ABOUT_NUMBERS.search(failure.message))
        return explain(failure) if about_values and _in_operands(failure) else None
    from_a_check = not isinstance(failure.error, (LookupError, OSError, TypeError, AttributeError, NameError))
    if from_a_check and (failure.watcher.damage.inspected or _ABOUT_NUMBERS.search(failure.message)):
        return explain(failure)
    return None


def explain_silent(watcher: Watcher, failed: bool) -> Report | None:
    """For a program that ended without an error of its own to explain."""
    damage = watcher.damage
    bad = damage.lasting() or damage.unused_loss
    stepped_since = watcher.graph.last_update > watcher.graph.last_backward_clock
    if failed:
        bad = bad or damage.inspected or damage.gradient
    elif not (damage.loss_is_scaled or damage.has_recovered or stepped_since):
        bad = bad or damage.gradient  # training ended on it
    return _report(bad, watcher, None) if bad else None


def _in_operands(failure: Failure) -> BadValue | None:
    for tensor in failure.attempt.tensors if failure.attempt else ():
        record = failure.watcher.ledger.get(tensor)
        if record and record.bad and not record.bad.deliberate and values.non_finite(tensor):
            return record.bad
    return None


def _report(bad: BadValue, watcher: Watcher, noticed: Place | None) -> Report:
    event, value = bad.event, "NaN" if bad.is_nan else "an infinity"
    related = [(bad.mask, "the infinities of the mask are made here"), (noticed, "noticed here")]
    if bad.no_labels:
        cause = "After this line every label is the ignored one, so the mean loss is 0 / 0."
        fix = (
            "Keep some answer tokens in each batch (truncate less, or from the left), or leave such rows out."
        )
        return blame("non-finite", bad.no_labels, cause, fix, [(event.place, "the loss"), *related])
    if bad.from_outside:
        event = event._replace(place=watcher.workers.origin(event, "bad"))
        elsewhere = _from_another_rank(watcher) if watcher.ranks else None
        if elsewhere:
            return elsewhere
        cause = f"The tensor from this line ({bad.operands}) held {value} that no operation was seen to make."
        fix = (
            "Initialise the tensor (torch.empty does not), or clean the data or weights that it is read from."
        )
    elif event.op.startswith("lift_fresh"):
        cause, fix = f"The data that enters torch here holds {value}.", "Drop or fill those values first."
    else:
        during = f"In the backward pass of this line, {event.op}" if event.backward else event.op
        cause = f"{during} made {value}{f' from {bad.operands}' if bad.operands else ''}."
        cause += " It is the first bad value on the way to the loss or a gradient."
        fix = next((fix for ops, fix in _FIXES.items() if event.op in ops), _GENERAL_FIX)
        if event.backward:
            fix = (
                "The derivative is infinite at these inputs, as for sqrt, log or a norm at 0. Clamp the input or"
                " add an epsilon; masking the result with torch.where does not protect the gradient."
            )
        if bad.mask:
            fix = (
                "Leave something unmasked in each row, or mask with torch.finfo(dtype).min in place of -inf."
            )
    return blame("non-finite", event.place, cause, fix, related)


def _from_another_rank(watcher: Watcher) -> Report | None:
    ranks = watcher.ranks
    for peer in ranks.peers() if ranks else ():
        published = ranks and ranks.read(peer, "bad")
        if published:
            op, frames = published
            place = Place(Frame(*frame) for frame in frames)
            cause = f"On rank {peer}, {op} made a value that is not finite, and a collective brought it here."
            return blame("non-finite", place, cause, f"See the report of rank {peer}.")
    return None
