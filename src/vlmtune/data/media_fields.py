"""From what a row says about its media to sources. Nothing is opened."""

# pathlib would cost more than all the rest of reading a row.
# ruff: noqa: PTH109, PTH110, PTH111, PTH118, PTH120

import base64
import math
import os
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from vlmtune.data.json_values import parse_value
from vlmtune.data.names import plain_name
from vlmtune.data.options import ReadOptions
from vlmtune.data.problems import RowError, brief
from vlmtune.media.sources import EMBEDDED, MEDIA_SUFFIXES, STILL_SUFFIXES, ImageSource, VideoSource, is_url

_NO_MEDIUM = frozenset(["", "-", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n"])
_LOCATION_KEYS = ("bytes", "base64", "frames", "image", "video", "imageurl", "videourl", "path", "url", "src")
_HINTS = frozenset(["type", "index", "detail", "fps", "minpixels", "maxpixels"])
_BARE_BASE64 = ("/9j/", "iVBORw0KGgo", "UklGR", "R0lGOD")
_is_plain_relative = re.compile(r"[^./~][^/]*+(?:/[^./][^/]*+)*+").fullmatch
_SEPARATOR = re.compile(r"[,;|\n]")
_is_one_picture = re.compile(r"[\w/-]++\.(?:jpe?g|png|webp)").fullmatch
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d?(?:\.\d+)?)")


def is_blank(value: Any) -> bool:
    """Null, as JSON, pandas and spreadsheets write it."""
    if isinstance(value, str):
        return len(value) < 20 and value.strip().lower() in _NO_MEDIUM
    return value is None or value is False or value == [] or (isinstance(value, float) and math.isnan(value))


class MediaFields:
    """Resolves the media of rows whose relative paths start at `folder`, unless the options name another."""

    def __init__(self, folder: str, options: ReadOptions) -> None:
        self._image_folder = _absolute(options.image_folder or folder)
        self._video_folder = _absolute(options.video_folder or folder)
        self._allow_urls = options.allow_urls
        self._embedded: dict[bytes, bytes] = {}

    def images(self, value: Any) -> list[ImageSource]:
        if isinstance(value, str) and _is_one_picture(value):  # nearly every row, so kept quick
            return [ImageSource(_join(self._image_folder, value), None, value)]
        return [image for item in _items(value) if (image := self.image(item)) is not None]

    def image(self, value: Any) -> ImageSource | None:
        """None where the value names no picture."""
        value = _location_in(value)
        return None if is_blank(value) else ImageSource(*self._resolve(value, self._image_folder))

    def videos(self, value: Any) -> list[VideoSource]:
        items = _items(value)
        if items and all(isinstance(item, str) and _is_still(item) for item in items):
            items = [items]
        return [video for item in items if (video := self.video(item)) is not None]

    def video(self, value: Any) -> VideoSource | None:
        """A path, a list of frames, or an object with one of those and perhaps `start`, `end` and `fps`."""
        place = _location_in(value)
        if is_blank(place):
            return None
        if isinstance(place, list):
            frames = tuple(
                ImageSource(*self._resolve(_location_in(item), self._video_folder)) for item in place
            )
            video = VideoSource(frames[0].location, frames)
        else:
            location, content, written = self._resolve(place, self._video_folder)
            video = VideoSource(location, content=content, written=written)
        if not isinstance(value, dict):
            return video
        fields = {
            plain_name(key).removeprefix("video").removesuffix("time"): item for key, item in value.items()
        }
        return with_times(video, fields.get("start"), fields.get("end"), fields.get("fps"))

    def _resolve(self, value: Any, folder: str) -> tuple[str, bytes | None, str]:
        """A source's location, content and path as written."""
        if isinstance(value, str):
            path = value.strip()
            if ":" in path[:6]:
                if is_url(path):
                    return self._allowed(path), None, ""
                if path[:5].lower() == "data:":
                    return self._resolve(_data_uri_content(path), folder)
                if path[:7].lower() == "file://":
                    path = re.sub(r"^(localhost)?/(?=[A-Za-z]:)|^localhost(?=/)", "", unquote(path[7:]))
            if len(path) > 80 and path.startswith(_BARE_BASE64) and "." not in path:
                return self._resolve(_data_uri_content(f"data:;base64,{path}"), folder)
            path = path.replace("\\", "/")
            return _join(folder, path), None, path
        if isinstance(value, bytes):
            return EMBEDDED, self._embedded.setdefault(value, value), ""  # rows about one picture share it
        if isinstance(value, int) and not isinstance(value, bool):
            return self._resolve(str(value), folder)
        raise _not_a_medium(value)

    def _allowed(self, url: str) -> str:
        if not self._allow_urls:
            message = f"{brief(url)} is a URL, and nothing is fetched unless you allow it."
            raise RowError(
                "url-not-allowed", message, "Set allow_urls, or download the file and give its path."
            )
        return url


def with_times(video: VideoSource, start: Any, end: Any, fps: Any) -> VideoSource:
    """Fills in what the video does not say itself."""
    start = video.start or _seconds(start) or None
    end = _seconds(end) if video.end is None else video.end
    if end is not None and end <= (start or 0):
        message = f"The clip ends at {end:g} s, which is not after its start at {start or 0:g} s."
        raise RowError("bad-time", message, "Correct start or end.")
    return replace(video, start=start, end=end, fps=video.fps or _seconds(fps) or None)


def _seconds(value: Any) -> float | None:
    if is_blank(value):
        return None
    text = str(value).strip().removesuffix("s").replace(",", ".")
    clock = _CLOCK.fullmatch(text)
    try:
        seconds = int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3]) if clock else float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        message = f"{brief(value)} is not a time or a rate."
        raise RowError(
            "bad-time", message, "Write a number of seconds, such as 12.5, or a time such as 1:02.5."
        )
    return seconds


def _items(value: Any) -> list[Any]:
    """A list, one item in place of a list, or a list written into one cell."""
    if isinstance(value, str):
        if value.startswith("[") and value.endswith("]"):
            return parse_value(value)
        if value.startswith("{") and value.endswith("}"):
            return [parse_value(value)]
        if len(value) < 100_000 and _SEPARATOR.search(value):
            paths = [path.strip() for path in _SEPARATOR.split(value) if path.strip()]
            if all(path.lower().endswith(MEDIA_SUFFIXES) for path in paths):
                return paths
    return value if isinstance(value, list) else [value]


def _location_in(value: Any) -> Any:
    """Unwraps `{"bytes": ..., "path": ...}`, `{"image_url": {"url": ...}}` and their kin."""
    while isinstance(value, dict):
        fields = {plain_name(key): item for key, item in value.items() if not is_blank(item)}
        key = next((key for key in _LOCATION_KEYS if key in fields), None)
        if key is None and fields.keys() - _HINTS:
            raise _not_a_medium(value)
        value = fields.get(key or "")
        if key in ("bytes", "base64") and isinstance(value, str) and not value.startswith("data:"):
            value = f"data:;base64,{value}"
    return value


def _not_a_medium(value: Any) -> RowError:
    message = f"{brief(value)} does not name a picture or video."
    return RowError("bad-media-field", message, "Give a path, a list of paths or a data: URI.")


def _is_still(path: str) -> bool:
    return path.strip().lower().endswith(STILL_SUFFIXES) or (
        path.startswith("data:image/") and not path.startswith("data:image/gif")
    )


def _data_uri_content(uri: str) -> bytes:
    header, comma, payload = uri.partition(",")
    try:
        content = unquote_to_bytes(payload)
        if header.lower().endswith(";base64"):
            digits = content.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
            content = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        content = b""
    if not comma or not content:
        message = f"The data: URI {brief(uri)} is empty or is not valid base64."
        raise RowError(
            "bad-media-field", message, "Encode the file again. In a CSV file, put the URI in quotes."
        )
    return content


def _absolute(folder: str) -> str:
    return _join(os.getcwd(), folder if os.path.exists(folder) else folder.replace("\\", "/"))


def _join(folder: str, path: str) -> str:
    if _is_plain_relative(path) and os.sep == "/" != folder:
        return f"{folder}/{path}"
    if path.startswith("~/"):
        path = os.path.expanduser("~") + path[1:]
    path = os.path.join(folder, path)
    if ".." in path:
        # Where `..` leads depends on symbolic links.
        above, dots, below = f"{path}/".rpartition("/../")
        if dots:
            path = os.path.join(_real_parent(above), below)
    # Before Python 3.11.5, normpath cuts a path at a NUL.
    return path if "\0" in path else os.path.normpath(path)


@lru_cache(maxsize=256)
def _real_parent(folder: str) -> str:
    try:
        return os.path.dirname(os.path.realpath(folder or os.sep))
    except ValueError:
        return f"{folder}/.."
