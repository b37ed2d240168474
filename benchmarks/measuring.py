"""Running a command in a fresh process, and the machine's own figures."""

import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int


def run_module(arguments: list[object], cache: Path, log: Path) -> Usage:
    """`python -m ...` with `cache` as its cache folder. Downloaded models stay where they are."""
    models = os.environ.get(
        "HF_HOME", Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": str(models)}
    started = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)], env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed:\n{log.read_text()[-3000:]}")
    return Usage(time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def matmul_peak(dtype: torch.dtype) -> float:
    """Operations a second in the best of a few large matrix products."""
    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 1200)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    times = []
    for _ in range(30):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{os.cpu_count()} cores of {torch.cpu.get_capabilities().get('cpu_name', platform.processor())}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
