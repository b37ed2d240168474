"""A loss with no path back to anything trainable."""

from __future__ import annotations

import gc

import torch

from ..evidence import internals
from ..evidence.ledger import describe, tensors_in
from ..evidence.lineage import Cut
from ..report import Report, blame
from .failure import Failure

_LEFT_TORCH = (
    "The values left torch here, as a number or an array, and the tensor made from them has no history.",
    "Stay with tensors: use torch operations, and torch.stack or sum to combine losses.",
)
# reason: (how likely it is to be the fault when the loss lies behind several cuts, cause, fix)
_REASONS = {
    "checkpoint": (
        5,
        "Reentrant checkpointing was given no input that requires grad, so its output is cut off from the"
        " trainable parameters inside it.",
        "Pass use_reentrant=False, or make the input require grad (model.enable_input_require_grads()).",
    ),
    "function": (
        4,
        "A custom autograd Function used trainable tensors that were not among its inputs.",
        "Pass those tensors to apply() as arguments of their own, and return their gradients from backward.",
    ),
    "detach": (
        4,
        "{op} made a tensor with no history here, and the loss was computed from that.",
        "Compute the loss from the original tensor; to copy or combine tensors, use clone, cat or stack.",
    ),
    "left-torch": (4, *_LEFT_TORCH),
    "no-grad": (
        4,
        "Gradients were switched off here, and the loss was computed from what ran without them.",
        "Run the trainable part, and the loss, with gradients on.",
    ),
    "inference": (
        4,
        "Inference mode was switched on here, and the loss was computed from what ran under it.",
        "Run the trainable part, and the loss, outside torch.inference_mode().",
    ),
    "not-differentiable": (
        3,
        "{op} has no derivative, so the path from the loss to the model ends here.",
        "Compute the loss from the scores themselves, or use a smooth stand-in such as softmax.",
    ),
    "frozen": (
        2,
        "The parameters behind the loss do not require grad; the last of them was frozen here.",
        "Leave the part to be trained unfrozen, and check that the forward pass goes through it.",
    ),
    "maybe-left-torch": (2.5, *_LEFT_TORCH),
}


def explain(failure: Failure) -> Report | None:
    if "inference tensor" in failure.message.lower():
        return _explain_inference_tensor(failure)
    lineage = failure.watcher.lineage
    roots = internals.backward_roots(failure.frames)
    roots = [root for root in roots if not root.requires_grad] or roots
    if failure.says("Tensors does not require grad") and failure.call:
        return _explain_input(failure, tensors_in(failure.call.args[1:2]))
    cuts = [cut for root in roots for cut in lineage.marks(root).cuts]
    if not roots and lineage.last_freeze:
        cuts = [lineage.last_freeze]
    if not cuts and lineage.grad_off and not torch.is_grad_enabled():
        cuts = [Cut(lineage.grad_off, "no-grad")]
    if not cuts:
        if not roots:
            return None
        cause = "Nothing that the differentiated tensor was computed from leads to the tensors in question."
        fix = "Compute it from the model's output, and return no constant in its place."
        origin = failure.watcher.ledger.get(roots[0])
        place = origin.dtype_from.place if origin and not roots[0].requires_grad else failure.place
        return blame("no-grad-path", place, cause, fix, [(failure.place, "differentiated here")])
    optimized = [
        parameter
        for candidate in gc.get_objects()
        if issubclass(type(candidate), torch.optim.Optimizer)
        for group in getattr(candidate, "param_groups", ())
        for parameter in group["params"]
    ]
    cut = max(cuts, key=lambda cut: _suspicion(cut, optimized))
    _, cause, fix = _REASONS[cut.reason]
    cause = cause.format(op=cut.event.op)
    parameters = failure.watcher.modules.parameters()
    if cut.reason == "frozen" and parameters:
        cause += f" {sum(p.requires_grad for p in parameters)} of {len(parameters)} parameters are trainable."
    related = [(failure.watcher.ledger.made(root), "the loss") for root in roots[:1]]
    return blame("no-grad-path", cut.event.place, cause, fix, [*related, (failure.place, "noticed here")])


def _suspicion(cut: Cut, optimized: list) -> tuple[float, int]:
    """Cutting off a teacher or a backbone is routine; cutting off what the optimizer holds is not."""
    score = _REASONS[cut.reason][0]
    if cut.reason == "frozen":
        nothing_trains = bool(optimized) and not any(parameter.requires_grad for parameter in optimized)
        return (6 if nothing_trains else score), cut.event.clock
    if cut.parameter is not None and optimized and all(id(p) != cut.parameter for p in optimized):
        return 1, 0
    return score, 0


def _explain_input(failure: Failure, inputs: list[torch.Tensor]) -> Report | None:
    watcher = failure.watcher
    for tensor in inputs:
        record = watcher.ledger.get(tensor)
        if record and not tensor.requires_grad:
            cuts = [record.frozen] if record.frozen else watcher.lineage.marks(tensor).cuts
            cause = (
                f"A gradient is asked for with respect to a tensor ({describe(tensor)}) that requires none."
            )
            fix = "Call requires_grad_() on it before the forward pass, or leave it out of the inputs."
            place = cuts[0].event.place if cuts else record.made.place
            return blame("no-grad-path", place, cause, fix, [(failure.place, "asked for here")])
    return None


def _explain_inference_tensor(failure: Failure) -> Report | None:
    ledger, latest = failure.watcher.ledger, failure.watcher.lineage.inference
    operands = failure.attempt.tensors if failure.attempt else []
    if not operands and failure.frames:  # a custom Function, which is no torch call
        operands = tensors_in(failure.frames[-1].f_locals.get("args"))
    tensor = next((tensor for tensor in operands if tensor.is_inference()), None)
    record = None if tensor is None else ledger.get(tensor)
    place = (record and record.inference) or (latest and latest.place)
    if place is None:
        return None
    cause = (
        f"A tensor{'' if tensor is None else f' ({describe(tensor)})'} made under this torch.inference_mode()"
        " is used in training, where autograd can neither save nor change it."
    )
    fix = "Use torch.no_grad() here, or clone() the tensor after the block."
    related = [(record.made.place if record else None, "made here"), (failure.place, "used here")]
    return blame("no-grad-path", place, cause, fix, related)
