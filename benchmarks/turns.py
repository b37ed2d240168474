"""Processes that take turns of a few seconds, so that a shared machine's slow spells fall on all alike."""

import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measuring import Usage, start_module, usage_of


@dataclass
class Runner:
    """`python -m arguments`, which runs for `turn` seconds at a time."""

    arguments: list[object]
    cache: Path
    log: Path
    turn: float
    turns: list[tuple[float, float]] = field(default_factory=list)
    usage: Usage | None = None
    pid: int | None = None

    def seconds_between(self, start: float, end: float) -> float:
        """How long it ran between two moments of `time.time`."""
        return sum(max(0.0, min(end, stop) - max(start, go)) for go, stop in self.turns)

    def take_turn(self) -> None:
        go = time.time()
        self.pid = self.pid or start_module(self.arguments, self.cache, self.log)
        os.kill(self.pid, signal.SIGCONT)
        ended, status, resources = 0, 0, None
        while not ended and time.time() < go + self.turn:
            time.sleep(0.05)
            ended, status, resources = os.wait4(self.pid, os.WNOHANG)
        if not ended:
            os.kill(self.pid, signal.SIGSTOP)
        self.turns.append((go, time.time()))
        if ended:
            self.pid = None
            self.usage = usage_of(status, resources, self.seconds_between(0, time.time()), self.log)


def run_in_turns(runners: Sequence[Runner]) -> None:
    try:
        while waiting := [runner for runner in runners if runner.usage is None]:
            for runner in waiting:
                runner.take_turn()
    finally:
        for runner in runners:
            if runner.pid:
                os.kill(runner.pid, signal.SIGKILL)
