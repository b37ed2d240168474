"""Ctrl-C and SIGTERM wait for the step to end and be saved. A second Ctrl-C does not."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vlmtune.console import console


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def defer(number: int, frame: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()
        if not console.quiet:
            os.write(2, b"\nStopping once this step is saved. Ctrl-C again stops at once.\n")

    before = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
