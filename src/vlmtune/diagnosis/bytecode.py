"""What a running function's code object says about a line: its loop, its condition, its assignments."""

from __future__ import annotations

import dis
import re
from types import CodeType
from typing import NamedTuple

_ABOUT_RANK = re.compile(r"(?i)rank|is_main|master|process_zero|chief|process_index")
_TRUE_ON_EVERY_RANK = re.compile(r"(?i)__name__|is_initialized|is_available|distributed|world_size")
_ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}


class Guard(NamedTuple):
    line: int
    by_rank: bool


def _numbered(code: CodeType) -> list[tuple[dis.Instruction, int]]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    numbered = []
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        numbered.append((instruction, line))
    return numbered


def loop_around(code: CodeType, line: int) -> tuple[int, int] | None:
    """The first and last line of the innermost loop that holds a line."""
    instructions = _numbered(code)
    loops = []
    for jump, _ in instructions:
        if jump.opname == "FOR_ITER" or ("JUMP" in jump.opname and jump.argval < jump.offset):
            start, end = sorted((jump.offset, jump.argval))
            lines = [at for inner, at in instructions if start <= inner.offset < end]
            # A `continue` and an exception handler jump back too, but not over the whole body.
            is_loop = jump.opname == "FOR_ITER" or not any(i.opname == "FOR_ITER" for i, _ in instructions)
            if is_loop and line in lines:
                loops.append((min(lines), max(lines)))
    return min(loops, key=lambda loop: loop[1] - loop[0], default=None)


def guard_of(code: CodeType, line: int) -> Guard | None:
    """The condition under which a line runs, if that may differ between ranks."""
    instructions = _numbered(code)
    target = next((instruction.offset for instruction, at in instructions if at == line), -1)
    guards = []
    for jump, at in instructions:
        if jump.opname.startswith("POP_JUMP") and jump.offset < target and at < line:
            names = " ".join(i.argrepr for i, other in instructions if other == at and "LOAD" in i.opname)
            skipped = [i.opname for i, _ in instructions if jump.offset < i.offset < jump.argval]
            leaves_early = bool(skipped) and skipped[-1].startswith("RETURN")
            # Before Python 3.10, a condition at the end of a loop's body jumps straight back to its top.
            covers = jump.argval > target or jump.argval < jump.offset
            by_rank = bool(_ABOUT_RANK.search(names))
            if (covers or leaves_early) and (by_rank or not _TRUE_ON_EVERY_RANK.search(names)):
                guards.append(Guard(at, by_rank))
    return max(guards, key=lambda guard: (guard.by_rank, guard.line), default=None)


def stores(code: CodeType, name: str, is_attribute: bool) -> tuple[list[int], list[int]]:
    """The lines that assign a variable or an attribute, and those that add to the container in it."""
    instructions = _numbered(code)
    assigning, adding = [], []
    for position, (instruction, line) in enumerate(instructions):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if (
            name not in names
            or "CONST" in instruction.opname
            or is_attribute != ("ATTR" in instruction.opname)
        ):
            continue
        if instruction.opname.startswith("STORE"):
            assigning.append(line)
        elif any(_adds(later) for later, at in instructions[position + 1 : position + 8] if at == line):
            adding.append(line)
    return assigning, adding


def _adds(instruction: dis.Instruction) -> bool:
    is_method = instruction.opname in ("LOAD_METHOD", "LOAD_ATTR")
    return instruction.opname == "STORE_SUBSCR" or (is_method and instruction.argval in _ADDING)
