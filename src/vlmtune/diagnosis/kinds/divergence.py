"""The call on which ranks went separate ways."""

from __future__ import annotations

from dataclasses import replace

from ..evidence.ranks import Call, CallLine, Ranks
from ..places import USER, Frame, Place
from ..report import Report, blame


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
    return Place(Frame(*line[:3]) for line in call.lines)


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

    def lone_line(call: Call) -> CallLine | None:
        """The outermost line of the call that the other rank has never been on."""
        return next((line for line in reversed(call.lines) if line[:2] not in visited[call.rank]), None)

    # Calls that look alike pair up without an error, so the ranks may have parted before it showed.
    # Two lone calls that meet are the usual way to let one rank go first.
    parted = (
        (mine, theirs)
        for mine, theirs in pairs
        if theirs and bool(lone_line(mine)) != bool(lone_line(theirs))
    )
    guilty, other = next(parted, pairs[-1])

    def suspicion(call: Call, rival: Call) -> tuple:
        guarded = _guarded_line(call, rival)
        by_rank = bool(guarded and guarded.by_rank and lone_line(call))
        lone = bool(lone_line(call))
        return (
            by_rank,
            bool(guarded) and lone,
            _is_left_behind(call, rival),
            lone,
            "barrier" not in call.op,
            -call.rank,
        )

    if other and suspicion(other, guilty) > suspicion(guilty, other):
        guilty, other = other, guilty
    guarded = _guarded_line(guilty, other)
    fix = "Make every rank reach the same collectives in the same order: guard the printing, never the call."
    if not guarded and (other is None or _is_left_behind(guilty, other)):
        fix = (
            "Give every rank the same number of steps (DistributedSampler; skip a batch on all ranks or on"
            " none), or train under model.join()."
        )
    elif other and other.lines == guilty.lines:
        fix = "Give the call tensors of the same size and dtype on every rank: pad them, or gather objects."
    cause = f"Rank {guilty.rank} called {_named(guilty)} as its collective number {guilty.number + 1}, where"
    cause += f" rank {other.rank} called {_named(other)}." if other else f" rank {peer} called none."
    place = _place(guilty)
    related = [(place, "the collective")]
    if other:
        related.append((_place(other), f"rank {other.rank} was here"))
    line = guarded if guarded and guarded.by_rank else lone_line(guilty)
    at_fault = place.from_frame(Frame(*line[:3])) if line and line.role == USER else place
    return blame("distributed", at_fault, cause, fix, related)


def _guarded_line(call: Call, other: Call | None) -> CallLine | None:
    """The line of a call that runs under a condition which the other rank's call does not."""
    shared = {(line.file, line.guard) for line in other.lines} if other else set()
    guarded = [line for line in call.lines if line.guard and (line.file, line.guard) not in shared]
    return max(guarded, key=lambda line: line.by_rank, default=None)


def _is_left_behind(call: Call, other: Call) -> bool:
    """Whether `call` comes from inside a loop that the other rank has left."""
    for depth, (own, theirs) in enumerate(zip(reversed(call.lines), reversed(other.lines))):
        if own[:2] != theirs[:2]:
            if own.loop and own.file == theirs.file and not own.loop[0] <= theirs.line <= own.loop[1]:
                return True
            inner = call.lines[: len(call.lines) - depth - 1]
            return any(line.loop for line in inner if line.role == USER)
    return False
