"""Says where a missing file probably is."""

# pathlib is too slow for a data set whose every file is missing.
# ruff: noqa: PTH109, PTH112, PTH119, PTH120

import os
import threading
import time
import unicodedata
from collections import deque
from contextlib import suppress
from functools import lru_cache

from vlmtune.media.errors import MediaError
from vlmtune.media.sources import ImageSource, MediaSource

_MAX_ENTRIES_SEARCHED = 200_000
_MAX_FOLDERS_SEARCHED = 2000
_MAX_NAMESAKES = 200
_SECONDS_A_LISTING_LASTS = 30
_searching = threading.Lock()


def missing(source: MediaSource) -> MediaError:
    setting = "image_folder" if isinstance(source, ImageSource) else "video_folder"
    fix = _suggest(source.location, source.written, setting)
    fix = fix or f"Correct the path, or set {setting} to the folder that the paths start from."
    return MediaError("media-missing", f"{source.location} does not exist.", fix)


def _suggest(location: str, written: str, setting: str) -> str | None:
    relative = os.path.normpath(written)
    base = location.removesuffix(os.sep + relative) or os.sep
    while not os.path.isdir(base) and base != os.path.dirname(base):
        base = os.path.dirname(base)
    name = os.path.basename(location)
    nearby = _namesakes(base, 5, name)
    for path in nearby:
        if _fold(path) == _fold(location):
            return f"{path} exists, and differs only in letter case or accents. Spell the path that way."
    for root, depth in ((base, 5), (os.path.dirname(base), 3), (os.getcwd(), 2)):
        for path in _namesakes(root, depth, name):
            if path.endswith(os.sep + relative):
                return f"Set {setting} to {path.removesuffix(os.sep + relative)}, which has {relative}."
    for path in nearby:
        if _fold(os.path.basename(path)) == _fold(name):
            return f"A file of that name is at {path}. Correct the path or {setting}."
    return f"Did you mean {nearby[0]}?" if nearby else None


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _stem(name: str) -> str:
    return _fold(name.rpartition(".")[0] or name)


def _namesakes(root: str, depth: int, name: str) -> list[str]:
    if root == os.path.dirname(root):
        return []
    with _searching:
        return _paths_by_stem(root, depth, time.monotonic() // _SECONDS_A_LISTING_LASTS).get(_stem(name), [])


@lru_cache(maxsize=8)
def _paths_by_stem(root: str, depth: int, period: float) -> dict[str, list[str]]:
    """What lies under `root`, nearest first. `period` only makes the cached answer expire."""
    paths: dict[str, list[str]] = {}
    waiting = deque([(root, depth)])
    entries_left = _MAX_ENTRIES_SEARCHED
    for _ in range(_MAX_FOLDERS_SEARCHED):
        if not waiting:
            break
        folder, levels = waiting.popleft()
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (entries_left := entries_left - 1) < 0:
                    return paths
                namesakes = paths.setdefault(_stem(entry.name), [])
                if len(namesakes) < _MAX_NAMESAKES:
                    namesakes.append(entry.path)
                if levels > 1 and not entry.name.startswith(".") and entry.is_dir():
                    waiting.append((entry.path, levels - 1))
    return paths
