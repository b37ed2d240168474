"""metrics.jsonl as curves of a bounded size, however long the run."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MOST_POINTS = 400
CURVES = ("loss", "learning_rate", "grad_norm", "eval_loss")


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


@dataclass(slots=True)
class Point:
    """Neighbouring steps as one. Their extremes are kept, so that no spike is averaged away."""

    count: int
    steps: float
    total: float
    low: float
    high: float

    @property
    def step(self) -> float:
        return self.steps / self.count

    @property
    def mean(self) -> float:
        return self.total / self.count

    def absorb(self, other: "Point") -> "Point":
        self.count += other.count
        self.steps += other.steps
        self.total += other.total
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self


@dataclass
class Curve:
    points: list[Point] = field(default_factory=list)
    steps_a_point: int = 1
    last: float = math.nan

    def add(self, step: float, value: float) -> None:
        self.last, point = value, Point(1, step, value, value, value)
        if len(self.points) == MOST_POINTS and self.points[-1].count == self.steps_a_point:
            self.points = [a.absorb(b) for a, b in zip(self.points[::2], self.points[1::2], strict=True)]
            self.steps_a_point *= 2
        if self.points and self.points[-1].count < self.steps_a_point:
            self.points[-1].absorb(point)
        else:
            self.points.append(point)


@dataclass
class History:
    curves: dict[str, Curve] = field(default_factory=lambda: {name: Curve() for name in CURVES})
    step: int = 0
    epoch: float = 0.0
    rows: float = 0.0
    seconds: float = 0.0

    def add(self, event: Any) -> None:
        if not isinstance(event, dict) or not is_number(step := event.get("step", "")):
            return
        for name, curve in self.curves.items():
            if is_number(value := event.get(name, "")):
                curve.add(step, value)
        self.step = int(step)
        if is_number(epoch := event.get("epoch", "")):
            self.epoch = epoch
        if is_number(event.get("rows")) and is_number(event.get("seconds")):
            self.rows += event["rows"]
            self.seconds += event["seconds"]


class MetricsReader:
    """Reads each line once. A resumed run cuts the file short, and then it starts again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._forget()

    def _forget(self) -> None:
        self.history, self.position, self.last_line = History(), 0, b""

    def read(self) -> History:
        try:
            with self.path.open("rb") as file:
                file.seek(self.position - len(self.last_line))
                if file.read(len(self.last_line)) != self.last_line:
                    self._forget()
                    file.seek(0)
                for line in file:
                    if not line.endswith(b"\n"):  # still being written
                        break
                    self.position, self.last_line = self.position + len(line), line
                    self.history.add(parsed(line))
        except OSError:
            self._forget()
        return self.history


def parsed(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError):
        return None
