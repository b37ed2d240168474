"""`with vlmtune.doctor():`"""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING

from . import messages, taps
from .report import Report

if TYPE_CHECKING:
    from .examination import Examination


def current_rank() -> int | None:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdigit() and size.isdigit() and int(size) > 1 else None


class doctor:
    """Watch a block of PyTorch code, and name the line at fault if it fails.

    The report is printed to standard error, unless `quiet`, and the error is raised as it would have been.
    Afterwards `report` holds the diagnosis, or None if the block was healthy.
    """

    _outermost: Examination | None = None
    _whole_program = False

    def __init__(self, *, quiet: bool = False) -> None:
        self.report: Report | None = None
        self._quiet = quiet
        self._examination: Examination | None = None
        self._nested = False
        self._waiting = ExitStack()

    def __enter__(self) -> doctor:
        self.report, self._examination = None, doctor._outermost
        self._nested = self._examination is not None
        if not self._nested:
            # A script may set variables that torch reads as it loads, so the script must import it first.
            self._waiting.enter_context(taps.when_imported("torch", self._start))
        return self

    def _start(self, torch: ModuleType) -> None:
        from .examination import Examination

        if doctor._outermost is None:
            doctor._outermost = Examination(self._deliver, current_rank(), self._whole_program)
        else:
            self._nested = True
        self._examination = doctor._outermost

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._waiting.close()
        if self._examination and not self._nested:
            doctor._outermost = None
            self._examination.finish(error)
        elif self._examination:
            report = self._examination.diagnose(error)
            if report:
                self._deliver(report)
        elif isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code not in (None, 0)):
            cause, fix = "The program failed before it imported torch.", "Start from its own message."
            self._deliver(
                Report("unknown", None, cause, fix, rank=current_rank(), error=messages.one_line(error))
            )
        self._examination = None

    def _deliver(self, report: Report) -> None:
        self.report = report
        if not self._quiet:
            print(f"\n{report}", file=sys.stderr, flush=True)
