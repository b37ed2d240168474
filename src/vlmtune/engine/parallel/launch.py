"""`nproc`: starting ranks on this machine, and bringing back what they return. It imports no torch."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlmtune.findings import Finding, InputError, RunError, printable
from vlmtune.settings.schema import Settings

FOLDER_VARIABLE = "VLMTUNE_LAUNCHER_FOLDER"
JOB, OUTCOME = "job.json", "outcome.json"
# After one rank has ended, the others have this long to explain it and to end too.
SECONDS_TO_FOLLOW = 40


class Echo(RunError):
    """The run failed, and another rank says why. `code` is the exit code that they share."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


def started_ranks() -> int | None:
    """How many ranks a launcher started, if this process is one of them."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdigit() and os.environ.get("RANK", "").isdigit() else None


def must_launch(settings: Settings) -> bool:
    return settings.nproc > 1 and started_ranks() is None


def launcher_folder() -> Path | None:
    return Path(folder) if (folder := os.environ.get(FOLDER_VARIABLE)) else None


def send_outcome(folder: Path, **outcome: Any) -> None:
    partial = folder / f"{os.getpid()}.partial"
    partial.write_text(json.dumps(outcome, default=str))
    partial.replace(folder / OUTCOME)


def leave_last_words(message: str) -> None:
    """For a rank that must end without returning to its caller."""
    if (folder := launcher_folder()) and folder.is_dir():
        send_outcome(folder, failure=message)
    else:
        os.write(2, f"{printable(message)}\n".encode())


def launch(workflow: str, settings: Settings, **options: Any) -> dict[str, Any]:
    """Run a workflow on `nproc` ranks. Returns the fields of its result, or raises what it raised."""
    with tempfile.TemporaryDirectory(prefix="vlmtune-ranks-") as name:
        folder = Path(name)
        given = settings.model_dump(mode="json", exclude_unset=True)
        (folder / JOB).write_text(json.dumps({"workflow": workflow, "settings": given, **options}))
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            with _passing_on_signals(ranks):
                for rank in range(settings.nproc):
                    # -P keeps the user's own files from shadowing modules.
                    command = [sys.executable, "-P", "-m", "vlmtune.workflows.rank"]
                    ranks.append(subprocess.Popen(command, env=_environment(rank, settings.nproc, folder)))
                first = _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        if not (folder / OUTCOME).exists():
            code = ranks[first].returncode
            if code in (-signal.SIGINT, -signal.SIGTERM):
                raise RunError("Interrupted.")
            how = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
            )
            raise RunError(f"Rank {first} {how}. Any checkpoint in the run folder is whole.")
        outcome = json.loads((folder / OUTCOME).read_text())
    if "failure" in outcome:
        raise RunError(outcome["failure"])
    if "refusal" in outcome:
        raise InputError(*(Finding(**each) for each in outcome["refusal"]))
    return outcome["result"]


def _environment(rank: int, ranks: int, folder: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // ranks))}
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        defaults["GLOO_SOCKET_IFNAME"] = loopback
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return (
        defaults | dict(os.environ) | {k: str(v) for k, v in place.items()} | {FOLDER_VARIABLE: str(folder)}
    )


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Returns the rank that failed first."""
    first, deadline = None, float("inf")
    while True:
        codes = [process.poll() for process in ranks]
        if first is None and (failed := [rank for rank, code in enumerate(codes) if code]):
            first, deadline = failed[0], time.monotonic() + SECONDS_TO_FOLLOW
        if None not in codes or time.monotonic() > deadline:
            return first or 0
        time.sleep(0.05)


@contextmanager
def _passing_on_signals(ranks: list[subprocess.Popen[bytes]]) -> Iterator[None]:
    """Always as SIGTERM: the terminal sends Ctrl-C to the ranks as well, and a second one stops them unsaved."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def pass_on(number: int, frame: object) -> None:
        for process in ranks:
            process.terminate()

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
