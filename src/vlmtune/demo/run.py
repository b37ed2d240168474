"""`vlmtune demo`: draw a task's data, and train on it."""

from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from vlmtune import api
from vlmtune.console import say
from vlmtune.findings import Finding, InputError
from vlmtune.results import TrainResult
from vlmtune.settings.names import current_names
from vlmtune.settings.schema import Settings

TASKS = ("chat", "grounding")


def run_demo(overrides: dict[str, Any]) -> TrainResult:
    """Each task's module has `draw(folder)`, which writes the data there and returns the settings."""
    overrides = current_names(overrides, Settings.model_fields)
    task = Settings(**overrides).task
    if task not in TASKS:
        raise InputError(
            Finding("bad-setting", f"There is no demo of {task}.", f"Pick {' or '.join(TASKS)}.")
        )
    folder = Path(overrides.get("output_dir") or _unused_folder(task))
    say(f"Drawing the demo's data in {folder / 'data'}")
    try:
        settings = import_module(f"vlmtune.demo.{task}").draw(folder / "data")
    except OSError as error:
        message = f"{folder} cannot be written: {error.strerror}."
        raise InputError(Finding("folder-unwritable", message, "Pick another output_dir.")) from None
    return api.train(**settings | overrides | {"output_dir": folder})


def _unused_folder(task: str) -> Path:
    name = "demo" if task == "chat" else f"demo-{task}"
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in candidates if not folder.exists())
