"""Two sizes that have to be equal, traced to where each was decided."""

from __future__ import annotations

import ast
import math

from ..evidence.batches import ROWS
from ..evidence.sizes import PARAMETER, Size
from ..places import Place
from ..source import deciding, edits, flow
from ..source.syntax import Code, users_code_at
from .conflicts import Conflict
from .deciders import Decider, Verdict, decider, layout, sources_of
from .failure import Failure

RESHAPING = {"view", "reshape", "flatten", "unflatten"}
_MOVING_OR_REDUCING = {"permute", "transpose", "t", "T", "mT", "movedim", "swapaxes", "__getitem__", "select"}
_MOVING_OR_REDUCING |= {"mean", "sum", "max", "amax", "view", "reshape"}


def verdict(failure: Failure, conflict: Conflict) -> Verdict | None:
    return (_of_layer if conflict.is_layer else _of_two)(failure, conflict)


def _resize(found: Decider, size: Size, other: Size) -> Verdict:
    is_itself = found.size is size
    # A size that is computed from a setting: would the input's own size, in that setting's place, make it fit?
    inputs = {step.value for step in other.history() if step.event.op != PARAMETER}
    for chain in flow.leaves(found.code) if is_itself and isinstance(found.code.node, ast.expr) else ():
        fitting = [
            value
            for value in inputs
            if flow.value_with(found.code, chain[-1].node, value) == other.value != value
        ]
        if fitting:
            why = f"The {size.value} is computed from this, and the input has {fitting[0]}."
            return Verdict(chain[-1], why, "Give both one value.", edits.replace(chain[-1], fitting[0]))
    why = f"This line decides the {size.value}" + ("." if is_itself else f", by way of a {found.size.value}.")
    diff = edits.replace(found.code, other.value) if found.is_spelled and is_itself else None
    call = deciding.tokenizing(found.code) if found.in_data and not found.is_spelled else None
    if call and other.event.place.column is None and size.value > other.value and not call.argument("images"):
        diff = edits.set_keywords(call, truncation=True, max_length=other.value)
        if diff and (other.dim is not None or other.event.op in ("expand", "__getitem__")):
            return Verdict(call, why, f"Truncate the rows to {other.value} tokens.", diff)
    return Verdict(found.code, why, f"Make it {other.value}, or change the other side to {size.value}.", diff)


def _of_layer(failure: Failure, conflict: Conflict) -> Verdict | None:
    """An input whose features are not those that a layer was built for."""
    tensor, given, wanted = conflict.tensor, conflict.given, conflict.wanted
    found = layout(failure.watcher, tensor, failure.event)
    if found is None:
        return None
    last = found.event
    if wanted.value in found.before[1:] and last.op in _MOVING_OR_REDUCING and last.place.is_users:
        why = f"This line made {list(tensor.shape)} from {list(found.before)}, which had that size."
        return Verdict(last.place, why, "Check which dimension it moves or reduces.")
    features_last = found.sizes[conflict.dim] is found.sizes[-1]
    other = found.sizes[1 if features_last else -1] if tensor.dim() > 2 else None
    if other and other.value == wanted.value and (other.event.op == PARAMETER or not features_last):
        at = failure.place if other.event.op == PARAMETER else other.event.place
        method = "movedim(1, -1)" if features_last else f"movedim(-1, {conflict.dim - tensor.dim()})"
        code = deciding.users_code(at)
        value = code.argument(None, 0) if code and at is failure.place else edits.value_of(code)
        why = "The input has that size in another dimension."
        return Verdict(code or at, why, f"Move it there, with {method}.", edits.call_on(value, method))
    are_features = any(size.event.op == PARAMETER for size in given.history())  # and not a picture's width
    if (
        tensor.dim() > 2
        and features_last
        and not are_features
        and math.prod(tensor.shape[1:]) == wanted.value
    ):
        code = failure.users_code
        diff = edits.call_on(code.argument(None, 0) if code else None, "flatten(1)")
        return Verdict(failure.place, "The input would fit if it were flattened.", "Flatten it first.", diff)
    layer, input_side = decider(wanted, sources_of(given)), decider(given, sources_of(wanted))
    # A layer that has run before is right, and so is one that a library built.
    if input_side and (failure.has_run or layer is None or (input_side.is_direct and not layer.is_direct)):
        return _resize(input_side, given, wanted)
    return _resize(layer, wanted, given) if layer else None


def _unmerged(one: Size, other: Size) -> tuple[Size, Size]:
    """Of two sizes that are products, as batch times length is, the factors in which they differ."""

    def factors(size: Size) -> list[Size]:
        is_product = size.event.op in RESHAPING and math.prod(p.value for p in size.parts) == size.value
        return [f for part in size.parts for f in factors(part)] if is_product and size.parts else [size]

    left, right = factors(one), factors(other)
    for factor in list(left):
        twin = next((size for size in right if size.value == factor.value), None)
        if twin:
            left.remove(factor)
            right.remove(twin)
    return (left[-1], right[-1]) if left and right else (one, other)


def _of_two(failure: Failure, conflict: Conflict) -> Verdict | None:
    """Two tensors that are combined. The second is the target or the mask, where there is one."""
    one, other = _unmerged(conflict.given, conflict.wanted)
    sides = [(decider(a, sources_of(b)), a, b) for a, b in ((other, one), (one, other))]
    known = [(found, a, b) for found, a, b in sides if found and found.size.event.op != ROWS]  # any should do
    if failure.says("weight tensor") and sides[0][0]:
        return _resize(*sides[0])  # type: ignore[arg-type]
    branch = _shrunk_branch(failure, one, other) or _shrunk_branch(failure, other, one)
    if branch and not conflict.has_labels:
        return branch
    direct = [side for side in known if side[0].is_direct and not side[0].in_data]
    weights = [side for side in direct if side[0].size.event.op == PARAMETER]
    if weights:
        return _resize(*max(weights, key=lambda side: side[0].size.event.clock))
    for found, a, b in direct:
        if found.size.event.op in RESHAPING:  # it mixed the batch into the features, and torch let it
            return _resize(found, a, b)._replace(diff=flattened(found.code, found.size.event.place))
    fixed = [side for side in direct if side[0].is_spelled and not side[0].size.parts]
    # Labels that are the rows' own length are right, however a script spells that length out.
    computed = [side for side in direct if side[0].size.parts and side[0].size.event.place.module]
    computed = computed or [
        side for side in direct if side[0].size.parts and _shares_function(side[0], failure)
    ]
    if computed and (len(computed) == 2 or conflict.has_labels):
        found, size, _ = max(computed, key=lambda side: side[0].size.event.clock)
        if len(computed) == 2 and not failure.place.is_users:
            return _resize(found, size, other if size is one else one)
        user = failure.place.user_line()
        why = f"{found.size.event.op} changed the length of one, and this line passes the other as it was."
        at = failure.place.from_frame(user) if user else failure.place
        return Verdict(at, why, "Pad, slice or resample both in the same way.")
    in_a_model = [
        side for side in fixed if side[0].size.event.place.module or side[0].size.event.op != "randn"
    ]
    ordered = in_a_model + fixed + direct + [side for side in known if side[0].is_direct] + known
    return _resize(*ordered[0]) if ordered else None


def _shrunk_branch(failure: Failure, size: Size, skipped: Size) -> Verdict | None:
    """Two branches of one input, as in a residual block or a U-Net, of which one has changed its size."""
    steps = [step for step in size.history() if step.parts and step.event.place.module]
    roots = {step.event for step in size.history()} & {step.event for step in skipped.history()}
    if not (
        steps and roots and steps[0].event.op.startswith(("conv", "max_pool", "avg_pool", "interpolate"))
    ):
        return None
    for step in steps:
        lost = step.parts[0].value - step.value
        built = users_code_at(step.event.place.module.built) if step.event.place.module else None
        call = built.call("Conv1d", "Conv2d", "Conv3d") if built else None
        is_own = step.event not in roots and step.event.op in ("conv1d", "conv2d", "conv3d")
        if call and is_own and lost and not call.argument("stride", 3):
            why = f"This convolution makes {step.value} of {step.parts[0].value}, and the other branch keeps its size."
            return Verdict(call, why, 'Pass padding="same".', edits.set_keyword(call, "padding", '"same"'))
        stride = call.argument("stride", 3) if call and is_own else None
        convolutions = call.function.inside(ast.Call) if call and stride and call.function else []
        for other in (
            c for c in convolutions if call and c.name == call.name and not c.argument("stride", 3)
        ):
            if stride and flow.giving(1, filter(None, [other.argument("kernel_size", 2)])):
                why = "The other branch is strided, and this one is not."
                return Verdict(
                    other, why, "Give it the same stride.", edits.set_keyword(other, "stride", stride.text)
                )
    why = "Both come from one input, and striding or pooling has changed the size of one."
    return Verdict(
        failure.place, why, "Bring them to one size here, or use an input that the strides divide."
    )


def _shares_function(found: Decider, failure: Failure) -> bool:
    code = users_code_at(failure.place)
    return code is not None and found.code.shares_function(code)


def flattened(code: Code | None, place: Place) -> str | None:
    """`x.view(a, b)` as `x.flatten(1)`."""
    running = users_code_at(place)
    call = running.call("view", "reshape") if running and code and running.line == code.line else None
    if call is None or len(call.arguments()) != 2 or not isinstance(call.node.func, ast.Attribute):
        return None
    return edits.replace(call, f"{call.at(call.node.func.value).text}.flatten(1)")
