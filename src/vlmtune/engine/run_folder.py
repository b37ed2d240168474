"""The files of a run. Each appears whole or not at all, whenever the process dies."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from vlmtune.findings import Finding, InputError, RunError
from vlmtune.settings.run_file import FORMAT_VERSION, RUN_FILE, require_known_format

METRICS, SUMMARY, PROGRESS = "metrics.jsonl", "summary.json", "progress.json"
FINDINGS, PREDICTIONS = "check.json", "predictions.jsonl"
REPORT = "report.html"
PARTIAL = ".partial-"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
MODEL_FILES = re.compile(r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)")
OWN_FILES = (RUN_FILE, METRICS, SUMMARY, FINDINGS, PREDICTIONS, REPORT)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def run_files(self) -> list[Path]:
        entries = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [
            e
            for e in entries
            if e.name in OWN_FILES or CHECKPOINT.fullmatch(e.name) or MODEL_FILES.fullmatch(e.name)
        ]

    def holds_a_run(self) -> bool:
        """The user's own settings, and what `check` wrote about them, may be waiting there for their run."""
        return any(file.name not in (RUN_FILE, FINDINGS, REPORT) for file in self.run_files())

    def checkpoints(self) -> list[Path]:
        found = [
            each
            for each in self.run_files()
            if CHECKPOINT.fullmatch(each.name) and (each / PROGRESS).is_file()
        ]
        return sorted(found, key=lambda each: int(each.name.rpartition("-")[2]))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, and clear what a killed one left half-written."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            message = f"Another run is writing to {self.path}."
            raise InputError(
                Finding("folder-in-use", message, "Stop it, or pick another output_dir.")
            ) from None
        except OSError as error:
            message = f"{self.path} cannot be written: {error.strerror}."
            raise InputError(Finding("folder-unwritable", message, "Pick another output_dir.")) from None
        try:
            for leftover in self.path.glob(f"{PARTIAL}*"):
                _delete(leftover)
            yield
        finally:
            lock.release()

    def remove(self, entry: Path) -> None:
        """Renamed first, so that half of a checkpoint is never taken for one."""
        _delete(entry.replace(self.path / f"{PARTIAL}old-{entry.name}"))

    @contextmanager
    def staging(self, name: str) -> Iterator[Path]:
        """A hidden place to write. A failure removes it and leaves everything else as it was."""
        partial = self.path / f"{PARTIAL}{name}"
        try:
            yield partial
        except (OSError, SafetensorError, RuntimeError) as error:
            raise self.write_failure(name, error) from error
        except Exception as error:
            if "os error" in str(error):  # the tokenizers library raises plain exceptions
                raise self.write_failure(name, error) from error
            raise
        finally:
            _delete(partial)

    def write_failure(self, name: str, error: BaseException) -> RunError:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        is_full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        whole = [each.name for each in self.checkpoints()[-1:]]
        advice = f"{whole[0]} is whole; --resume continues from it." if whole else "No checkpoint was saved."
        return RunError(
            f"{name} could not be written to {self.path}: {'the disk is full' if is_full else cause}. {advice}"
        )

    def write_text(self, name: str, text: str) -> None:
        with self.staging(name) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            _sync(partial)
            partial.replace(self.path / name)

    def append_text(self, name: str, text: str) -> None:
        try:
            with (self.path / name).open("a") as file:
                file.write(text)
        except OSError as error:
            raise self.write_failure(name, error) from error

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write_text(name, versioned_json(values))

    @contextmanager
    def new_checkpoint(self, step: int, keep: int | None) -> Iterator[Path]:
        name = f"checkpoint-{step}"
        with self.staging(name) as partial:
            partial.mkdir()
            yield partial
            _sync(*partial.rglob("*"), partial, self.path / METRICS)
            if (self.path / name).exists():
                self.remove(self.path / name)
            partial.replace(self.path / name)
            _sync(self.path)
        self.prune(keep)

    def prune(self, keep: int | None) -> None:
        for old in self.checkpoints()[:-keep] if keep else ():
            self.remove(old)

    @contextmanager
    def final_model(self) -> Iterator[Path]:
        with self.staging("model") as partial:
            partial.mkdir()
            yield partial
            # The config goes last: without it nothing mistakes the folder for a finished model.
            for file in sorted(
                partial.iterdir(), key=lambda file: file.name in ("config.json", "adapter_config.json")
            ):
                _sync(file)
                if file.is_dir():
                    _delete(self.path / file.name)
                file.replace(self.path / file.name)


def versioned_json(values: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n"


def read_versioned_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
        version = values.pop("format_version")
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        fix = "Delete it, or the checkpoint that holds it, and resume from the one before."
        raise InputError(Finding("run-unreadable", f"It is damaged: {error}.", fix, file=str(path))) from None
    require_known_format(version, str(path))
    return values


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(*paths: Path) -> None:
    for path in paths:
        if os.name == "posix" or path.is_file():
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
