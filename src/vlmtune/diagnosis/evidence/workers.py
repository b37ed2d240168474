"""Carries the origins of values from a DataLoader's forked workers back to the main process."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from typing import IO

import torch

from ..places import Event, Frame, Place
from .ledger import Record, dtype_name

_forks = 0  # between the first process and this one


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


class Workers:
    def __init__(self) -> None:
        self._forks_of_main = _forks
        self._file: IO[bytes] | None = None
        self._told: dict[tuple[Place, str], int] = {}
        with suppress(OSError):  # nameless, and inherited by every fork
            self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def in_worker(self) -> bool:
        return _forks != self._forks_of_main

    def tell(self, record: Record, dtype: torch.dtype) -> None:
        """Pass on what is new about a tensor that a worker made or wrote."""
        self._tell(dtype_name(dtype), record.dtype_from, 0)
        if record.bad and not record.bad.deliberate:
            self._tell("bad", record.bad.event, 0)
        if record.low and record.high:
            self._tell("low", record.low.event, -record.low.value)
            self._tell("high", record.high.event, record.high.value)

    def _tell(self, topic: str, event: Event, reach: int) -> None:
        if self._file and reach > self._told.get((event.place, topic), reach - 1):
            self._told[event.place, topic] = reach
            frames = [frame[:3] for frame in event.place.frames]
            self._file.write(json.dumps([topic, reach, frames]).encode() + b"\n")

    def origin(self, event: Event, topic: str, reach: int = 0) -> Place:
        """The place of an event or, if that is only where a worker's tensor arrived, the worker's own.

        The topic is a dtype's name, "bad", or "high" or "low" with the size of the value.
        """
        if self._file is None or event.op not in ("set_", "first use"):
            return event.place
        self._file.seek(0)
        notes = [json.loads(row) for row in self._file.read().split(b"\n")[:-1]]
        fitting = [(size, frames) for about, size, frames in notes if about == topic and size >= reach]
        if not fitting:
            return event.place
        return Place(Frame(*frame) for frame in min(fitting, key=lambda note: note[0])[1])

    def close(self) -> None:
        if self._file:
            self._file.close()
