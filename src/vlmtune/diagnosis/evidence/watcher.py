"""All that is known about a running program."""

from __future__ import annotations

import sys
from collections import deque
from types import FrameType
from typing import Any, Callable, NamedTuple

from ..places import Anchor, Event, Places
from .checkpoints import Checkpoints
from .graph import Graph
from .ledger import Ledger
from .lineage import Lineage
from .modules import Modules
from .ranks import Ranks
from .values import Damage
from .workers import Workers


class Placeholders(NamedTuple):
    """A comparison of token ids with one id, by which a model finds where its media go."""

    event: Event
    token: int
    ids: Any  # a copy
    made: Event  # where that id was put among the ids
    drops: tuple


class Watcher:
    def __init__(self) -> None:
        self.clock = 0  # counts operations
        self.anchors: list[Anchor] = []
        self.places, self.ledger, self.graph, self.modules = Places(), Ledger(), Graph(), Modules()
        self.lineage = Lineage(self.ledger, self.now)
        self.checkpoints, self.damage = Checkpoints(), Damage()
        self.ranks: Ranks | None = None
        self.workers = Workers()
        self.on_divergence: Callable[[], None] = lambda: None
        self.placeholders: deque[Placeholders] = deque(maxlen=6)
        self.added_tokens: deque[tuple[Event, range]] = deque(maxlen=64)
        self.model_calls: deque[int] = deque(maxlen=256)  # the clock at each
        self.writing_through_data = False

    def now(self, op: str) -> Event:
        anchor = self.anchors[-1] if self.anchors else None
        return Event(self.places.at(sys._getframe(1), anchor), op, self.clock)

    def release(self, frame: FrameType) -> None:
        """Drop a frame's anchor, and any that an interrupt left inside it."""
        for depth in reversed(range(len(self.anchors))):
            if self.anchors[depth].frame is frame:
                del self.anchors[depth:]
                break
