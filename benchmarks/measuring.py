"""Running a command in a fresh process, and the machine's own figures."""

import os
import platform
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Usage:
    seconds: float
    # The largest of the process and its children, and the CPU time of them all.
    peak_bytes: int
    cpu_seconds: float = 0.0


def start_module(arguments: list[object], cache: Path, log: Path) -> int:
    """`python -m ...` with `cache` as its cache folder. Downloaded models stay where they are."""
    models = os.environ.get(
        "HF_HOME", Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": str(models)}
    with log.open("w") as output:
        into_log = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
        command = [sys.executable, "-m", *map(str, arguments)]
        # In a session of its own: a paused process would be hung up on when the shell that began it ends.
        return os.posix_spawn(sys.executable, command, environment, file_actions=into_log, setsid=True)


def usage_of(status: int, resources: Any, seconds: float, log: Path) -> Usage:
    if status:
        raise SystemExit(f"A run ended with {os.waitstatus_to_exitcode(status)}:\n{log.read_text()[-3000:]}")
    return Usage(
        seconds,
        resources.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        resources.ru_utime + resources.ru_stime,
    )


def run_module(arguments: list[object], cache: Path, log: Path) -> Usage:
    started = time.perf_counter()
    pid = start_module(arguments, cache, log)
    try:
        _, status, resources = os.wait4(pid, 0)
    except KeyboardInterrupt:  # the terminal's signal does not reach another session
        os.kill(pid, signal.SIGKILL)
        raise
    return usage_of(status, resources, time.perf_counter() - started, log)


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{os.cpu_count()} cores of {torch.cpu.get_capabilities().get('cpu_name', platform.processor())}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
