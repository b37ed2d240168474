"""Where vlmtune keeps what it can compute again."""

from contextlib import suppress
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """The folder of one cache, created if that is possible. Callers must survive failing to write there."""
    folder = platformdirs.user_cache_path("vlmtune", appauthor=False) / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
