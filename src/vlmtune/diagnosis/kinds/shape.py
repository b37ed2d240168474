"""Shapes that an operation or a check does not accept."""

from __future__ import annotations

import ast
import re

import torch
from torch import nn

from ..evidence.watcher import Watcher
from ..report import Report, blame
from ..source import deciding, edits, flow
from ..source.syntax import Code, users_code_at
from . import axes, conflicts, mismatch
from .deciders import Verdict, decider
from .failure import Failure


def explain(failure: Failure) -> Report | None:
    operands = conflicts.operands(failure)
    conflict = conflicts.find(failure, operands)
    verdict = (
        axes.verdict(failure, operands, conflict)
        or (conflict and mismatch.verdict(failure, conflict))
        or _of_one(failure, operands)
    )
    name = failure.call.name if failure.call else "A check"
    shapes = " and ".join(str(list(tensor.shape)) for tensor in operands[:3])
    cause = (
        f"{name} was given {shapes}." if failure.call and shapes else failure.message.partition(": ")[2][:300]
    )
    related: list = [(failure.place, "they meet here")]
    for size in (conflict.given, conflict.wanted) if conflict else ():
        found = decider(size)
        related.append((found.code if found else size.event.place, f"{size.value} is decided here"))
    if conflict:
        cause += f" The size {conflict.given.value} has to equal {conflict.wanted.value}."
    return blame("shape", verdict.at, f"{cause} {verdict.why}", verdict.fix, related, verdict.diff)


def detect(failure: Failure) -> Report | None:
    """An error of any wording from a statement that reads a shape, or from the check of one."""
    if failure.attempt or not isinstance(failure.error, (AssertionError, ValueError, RuntimeError)):
        return None
    code = failure.raising_code
    tested = [code.statement, *code.guards()[:1]] if code else []
    tested += (
        flow.follow(code.statement.at(code.statement.node.value))
        if code and failure.says("values to unpack") and isinstance(code.statement.node, ast.Assign)
        else []
    )
    tested += (
        [source for step in tested[1:] for source in flow.sources(step)] if failure.says("to unpack") else []
    )
    names = {part.name for statement in tested for part in statement.walk(ast.Attribute)}
    return (
        explain(failure) if names & {"shape", "size", "ndim", "dim"} and conflicts.operands(failure) else None
    )


def explain_silent(watcher: Watcher) -> Report | None:
    if watcher.broadcast is None:
        return None
    place, given, wanted = watcher.broadcast
    cause = (
        f"This loss was given {list(given)} and {list(wanted)}. They broadcast, so it compares every prediction"
        " with every target, and the model can only learn their mean."
    )
    diff = _same_rank(users_code_at(place) if place.is_users else None, given, wanted)
    return blame("shape", place, cause, "Give both the same shape, as with squeeze(-1).", diff=diff)


def _same_rank(code: Code | None, given: tuple, wanted: tuple) -> str | None:
    call = code.call() if code else None
    if call is None or len(call.node.args) < 2:
        return None
    if given == (*wanted, 1) or wanted == (*given, 1):
        return edits.call_on(call.argument(None, int(len(wanted) > len(given))), "squeeze(-1)")
    return None


def _of_one(failure: Failure, operands: list[torch.Tensor]) -> Verdict:
    """A reshape that cannot be, a wrong number of dimensions, or a check in words of its own."""
    name, code = failure.call.name if failure.call else "", failure.users_code
    numbers = {int(number) for number in re.findall(r"\d+", failure.message)}
    sizes = [size for _, found in axes.layouts(failure, operands) for size in reversed(found.sizes)]
    for division in flow.backward_slice(code, ast.BinOp) if name in mismatch.RESHAPING else ():
        sides: list[tuple] = [next(flow.constants(part), (None, [])) for part in division.parts()]
        (whole, _), (parts, chain) = sides
        if (
            isinstance(division.node.op, ast.FloorDiv)
            and type(whole) is type(parts) is int
            and parts
            and whole % parts
        ):
            setting, fitting = flow.setting(chain), max(n for n in range(1, abs(parts) + 1) if whole % n == 0)
            why = f"{whole} does not divide into {parts} parts."
            return Verdict(setting, why, "Choose a divisor.", edits.replace(setting, fitting))
    if code and name in mismatch.RESHAPING:
        why = "This line asks for a shape that the tensor does not have the values for."
        return Verdict(
            code, why, "Take the sizes from the tensor itself.", _reshaped(code, failure, operands[0])
        )
    if code and failure.call and len(operands) > 1 and operands[0].dim() != operands[1].dim():
        diff = _same_rank(code, tuple(operands[0].shape), tuple(operands[1].shape))
        if name in conflicts.CLASS_LOSSES and operands[0].shape[:-1] == operands[1].shape:
            diff = edits.call_on(code.argument(None, 0), "movedim(-1, 1)")
        return Verdict(code, "They differ in their number of dimensions.", "Add or remove one here.", diff)
    if code and failure.call:
        return Verdict(
            code, "This line does not accept that shape.", "Compare it with what the error asks for."
        )
    if not isinstance(failure.module, nn.Module) and not failure.call and not code:  # a constructor's check
        settings = (
            deciding.spelled(n, flow.backward_slice(c, ast.Call))
            for n in sorted(numbers)
            if (c := failure.calling_code)
        )
        setting = next((flow.setting(chain) for chain in settings if chain), None)
        return Verdict(setting or failure.place, "This line gives one of them.", "Choose sizes that fit.")
    named = [size for size in sizes if size.value in numbers and size.value > 1] if not failure.call else []
    is_loss = failure.call and len(operands) > 1 and not operands[1].requires_grad
    targets = [size for _, found in axes.layouts(failure, operands[1:2]) for size in reversed(found.sizes)]
    for size in named or (targets if is_loss else sizes):
        found = decider(size)
        if found and found.is_direct:
            return Verdict(
                found.code, f"This line decides the {size.value}.", "Give it the size that is asked for."
            )
    for tensor, known in axes.layouts(failure, operands[1:2] if is_loss else []):
        return Verdict(
            known.event.place, f"This line gives the {list(tensor.shape)}.", "Match the output's shape."
        )
    return Verdict(failure.place, "", "Compare the shapes with what the error asks for.")


def _reshaped(code: Code, failure: Failure, tensor: torch.Tensor) -> str | None:
    call = code.call("view", "reshape")
    sizes = call.arguments() if call else []
    if not (call and sizes and tensor.dim() and isinstance(call.node.func, ast.Attribute)):
        return None
    first = [value for value, _ in flow.constants(sizes[0])]
    if first and first[0] not in (-1, len(tensor)):
        return edits.replace(sizes[0], f"len({call.at(call.node.func.value).text})")
    return mismatch.flattened(code, failure.place) if tensor.dim() > 3 else None
