"""The values of a grounding record, each checked as it is taken."""

from typing import Any

import numpy as np

from vlmtune.data.grounding_sample import Track
from vlmtune.data.marks import broken_character
from vlmtune.data.names import plain_name
from vlmtune.data.problems import RowError, brief

MAX_NUMBER = 10**9
_LAYOUT = "A row needs video, sentence, start, end and boxes, or the fields of VidSTG or HC-STVG."
_BOX_FORM = "Write each box as [x, y, width, height] in pixels."


class Fields:
    """An object of a record. Names match whatever their case and separators."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, dict):
            raise RowError("grounding-field", f"{brief(value)} is not an object with fields.", _LAYOUT)
        self.values = {
            plain_name(key): item for key, item in value.items() if item is not None and item != ""
        }

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self.values

    def get(self, *names: str) -> Any:
        """The value under the first of these names that is present."""
        for name in names:
            if name in self:
                return self.values[plain_name(name)]
        raise RowError("grounding-field", f"The row has no {names[0]}.", _LAYOUT)

    def items(self, name: str) -> list[Any]:
        value = self.get(name) if name in self else []
        if not isinstance(value, list):
            raise RowError("grounding-field", f"{name} is {brief(value)}, not a list.", _LAYOUT)
        return value

    def text(self, *names: str) -> str:
        value = self.get(*names)
        if not isinstance(value, str) or not value.strip():
            raise RowError(
                "grounding-field", f"{names[0]} is {brief(value)}, not text.", "Write it in words."
            )
        if error := broken_character(value):
            raise error
        return value.strip()

    def frame(self, *names: str) -> int:
        return frame_number(self.get(*names), names[0])

    def frames(self, start: str, end: str) -> range:
        return span(self.frame(start), self.frame(end))

    def positive(self, name: str) -> float:
        return positive(self.get(name), name)


def _number(value: Any) -> float:
    """NaN for what is not a number of a sensible size."""
    try:
        number = np.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan
    return number if abs(number) < MAX_NUMBER else np.nan


def positive(value: Any, name: str) -> float:
    if not (number := _number(value)) > 0:
        raise RowError("grounding-field", f"{name} is {brief(value)}, not a number above 0.", "Correct it.")
    return number


def frame_number(value: Any, name: str) -> int:
    if not (number := _number(value)).is_integer():
        fix = "Count frames from 0. For a time in seconds, multiply by the video's frame rate and round."
        raise RowError("grounding-field", f"{name} is {brief(value)}, not a frame number.", fix)
    return int(number)


def span(start: int, end: int) -> range:
    if end <= start:
        message = f"The frames from {start} up to {end} are none at all."
        raise RowError("empty-interval", message, "Make the end one more than the last frame.")
    return range(start, end)


def read_track(boxes: Any, first_frame: int) -> Track:
    """From a list with a box for each frame from `first_frame` on, or an object from frame number to box."""
    if isinstance(boxes, dict):
        # Parquet gives every row every other row's frames, with no box.
        by_frame = {frame_number(key, "A key of boxes"): box for key, box in boxes.items() if box is not None}
    else:
        by_frame = dict(enumerate(boxes, first_frame)) if isinstance(boxes, list) else {}
    if not by_frame:
        raise RowError("bad-box", f"{brief(boxes)} holds no boxes.", _BOX_FORM)
    frames = sorted(by_frame)
    array = _as_boxes([by_frame[frame] for frame in frames])
    if array is None:
        frame = next(frame for frame in frames if _as_boxes([by_frame[frame]]) is None)
        raise RowError("bad-box", f"The box of frame {frame} is {brief(by_frame[frame])}.", _BOX_FORM)
    return Track(np.array(frames), array)


def _as_boxes(boxes: list[Any]) -> np.ndarray | None:
    try:
        array = np.array(boxes, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if array.shape == (len(boxes), 4) and (np.abs(array) < MAX_NUMBER).all() else None
