"""The call on which ranks went separate ways."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Callable

from ..evidence.ranks import Call, Ranks
from ..places import USER, Frame, Place
from ..report import Report, blame
from ..source import flow
from ..source.project import key_of, project
from ..source.syntax import Code, code_at

# How torch, accelerate, transformers and Lightning tell a process which one it is.
_RANK_QUERIES = {
    "get_rank",
    "RANK",
    "LOCAL_RANK",
    "local_rank",
    "global_rank",
    "is_global_zero",
    "should_save",
}
_RANK_QUERIES |= {"process_index", "local_process_index", "is_main_process", "is_local_main_process"}
_RANK_QUERIES |= {"is_world_process_zero", "is_local_process_zero"}
_SIZE_QUERIES = {"get_world_size", "WORLD_SIZE", "world_size", "num_processes"}


def from_a_peer(ranks: Ranks, name: str = "report") -> Report | None:
    """The report of a rank that failed first, of which this rank's failure is only the echo."""
    for peer in ranks.peers():
        fields = ranks.read(peer, name)
        if fields and fields["rank"] == peer:
            report = Report.from_json(fields)
            if name == "report" and not report.cause.startswith("Rank "):
                return replace(report, cause=f"Rank {peer} failed first. {report.cause}")
            return report
    return None


def _place(call: Call) -> Place:
    return Place(call.lines)


def _named(call: Call) -> str:
    return f"{call.op.strip('_')}{f' ({call.payload})' if call.payload else ''}"


def divergence(ranks: Ranks, waited: bool) -> Report | None:
    """Compare this rank's collectives with its peers'. Unless it has `waited` in vain, a peer that is
    merely behind counts for nothing."""
    for group in sorted(ranks.counts, key=lambda group: group != ranks.last_group):
        for peer in ranks.peers(group):
            pairs: list[tuple[Call, Call | None]] = []
            for number in ranks.recent_numbers(group):
                mine, theirs = ranks.call(ranks.rank, group, number), ranks.call(peer, group, number)
                if mine is None:
                    continue
                if theirs is None and (ranks.read(peer, "finished") or waited):
                    theirs = ranks.call(peer, group, number)  # it may have been made in the meantime
                    if theirs is None and not ranks.has_passed(peer, group, number):
                        return _report_divergence(ranks, [*pairs, (mine, None)], peer)
                if theirs:
                    pairs.append((mine, theirs))
                    if not mine.fits(theirs):
                        return _report_divergence(ranks, pairs, peer)
    return None


def _report_divergence(ranks: Ranks, pairs: list[tuple[Call, Call | None]], peer: int) -> Report:
    visited = {ranks.rank: ranks.visited(peer), peer: ranks.visited(ranks.rank)}  # by the other of the two

    def lone_line(call: Call) -> Frame | None:
        """The outermost line of the call that the other rank has never been on."""
        return next((line for line in reversed(call.lines) if line[:2] not in visited[call.rank]), None)

    # Calls that look alike pair up without an error, so the ranks may have parted before it showed.
    # Two lone calls that meet are the usual way to let one rank go first.
    parted = (pair for pair in pairs if pair[1] and bool(lone_line(pair[0])) != bool(lone_line(pair[1])))
    mine, theirs = next(parted, pairs[-1])
    # Both ranks must come to the same verdict, so they ask in the same order.
    sides = sorted([(mine, theirs), *([(theirs, mine)] if theirs else [])], key=lambda side: side[0].rank)
    guilty, other, at, fix = _decided_by(sides, lone_line)
    cause = f"Rank {guilty.rank} called {_named(guilty)} as its collective number {guilty.number + 1}, where"
    cause += f" rank {other.rank} called {_named(other)}." if other else f" rank {peer} called none."
    related = [
        (_place(guilty), "the collective"),
        (other and _place(other), f"rank {other and other.rank} was here"),
    ]
    return blame("distributed", at, cause, fix, related)


def _decided_by(
    sides: list[tuple[Call, Call | None]], lone_line: Callable
) -> tuple[Call, Call | None, Code | Place, str]:
    """The call that has no partner, its rival, the line that decided so, and the fix."""
    same_order = (
        "Make every rank reach the same collectives in the same order: guard the printing, never the call."
    )
    for by_rank in (True, False):
        for call, rival in sides:
            guards = [guard for guard in _own_guards(call, rival) if _reads_rank(guard) or not by_rank]
            if guards and lone_line(call):
                return call, rival, guards[0], same_order
    for call, rival in sides:
        loop = _loop_left(call, rival)
        if loop:
            fix = "Give every rank the same number of steps (DistributedSampler; skip a batch on all ranks or on none)."
            return call, rival, _uneven(loop), fix
    for call, rival in sides:
        if rival and rival.lines == call.lines:
            return (
                call,
                rival,
                _place(call),
                "Give the call the same size and dtype on every rank: pad, or gather objects.",
            )
        line = lone_line(call)
        if line and line.role == USER:
            return call, rival, _place(call).from_frame(line), same_order
    call, rival = sides[0]
    return call, rival, next(iter(_own_guards(call, rival)), None) or _place(call), same_order


def _codes(call: Call | None) -> list[Code]:
    """The user's lines of a call, innermost first."""
    found = (code_at(_place(call), line) for line in call.lines if line.role == USER) if call else ()
    return list(filter(None, found))


def _own_guards(call: Call, rival: Call | None) -> list[Code]:
    """The conditions that a call runs under, unless the other rank's does too or they are the same for all."""
    shared = {(guard.node, _in_body(guard, code)) for code in _codes(rival) for guard in code.guards()}
    own = [(guard, _in_body(guard, code)) for code in _codes(call) for guard in code.guards()]
    return [
        guard for guard, side in own if (guard.node, side) not in shared and not _is_the_same_for_all(guard)
    ]


def _in_body(guard: Code, code: Code) -> bool:
    return guard.node.body[0].lineno <= code.line <= guard.node.body[-1].end_lineno


def _is_the_same_for_all(guard: Code) -> bool:
    asked = {part.name for part in flow.backward_slice(guard)}
    fixed = {"__name__", "is_initialized", "is_available", "get_world_size"}
    return (
        bool(asked & fixed)
        and not _reads_rank(guard)
        and not isinstance(guard.node.body[-1], (ast.Continue, ast.Break))
    )


def _reads_rank(code: Code) -> bool:
    """Whether a line itself tests the rank, perhaps by way of a variable or a helper."""
    return any(
        _asks(inner, _RANK_QUERIES)
        for part in code.walk(ast.expr)
        for inner in flow.follow(part)[-1].walk(ast.expr)
    )


def _loop_left(call: Call, rival: Call | None) -> Code | None:
    """The innermost loop around a call, if the other rank is not in it."""
    theirs = {loop.node for code in _codes(rival) for loop in code.around(ast.For, ast.While)}
    loop = next((loop for code in _codes(call) for loop in code.around(ast.For, ast.While)), None)
    return loop if loop and loop.node not in theirs else None


def _uneven(loop: Code) -> Code:
    """What ends or skips a loop's rounds on one rank, or else what gives each rank its share."""
    leaving = [
        branch
        for outer in (loop, *loop.around(ast.For, ast.While))
        for branch in outer.inside(ast.If)
        if any(isinstance(node, (ast.Continue, ast.Break, ast.Return)) for node in branch.node.body)
    ]
    parts = [
        part
        for part in flow.backward_slice(loop, ast.Name, ast.Attribute, ast.Call)
        if not isinstance(part.node.parent, (ast.Assign, ast.keyword, ast.Tuple, ast.Return))
        and part.node is not getattr(part.node.parent, "func", None)
        and not _is_handed_on(part)
    ]
    # The number of ranks decides how long a share is, and the rank only where it lies.
    sharing = [part for queries in (_SIZE_QUERIES, _RANK_QUERIES) for part in parts if _asks(part, queries)]
    return next(iter(leaving + sharing), loop)


def _is_handed_on(part: Code) -> bool:
    call = part.at(part.node.parent)
    return isinstance(call.node, ast.Call) and (call.name == "int" or bool(project().definitions(call.name)))


def _asks(code: Code, queries: set[str]) -> bool:
    last = flow.follow(code)[-1]
    key = key_of(last.node) or (last.name if isinstance(last.node, ast.Call) else None)
    asked = last.argument(None, 0) if key == "getenv" else None
    return (getattr(asked.node, "value", None) if asked else key) in queries or (
        isinstance(code.node, ast.Attribute) and code.name in queries
    )
