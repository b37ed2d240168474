"""Where a picture or a clip comes from."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ImageSource:
    """A picture at `location`, an absolute path. One embedded in the data file has `content` instead."""

    location: str
    content: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class VideoSource:
    """A video file, a GIF or a folder of frames at `location`, or a list of `frames`. Times are seconds."""

    location: str
    frames: tuple[ImageSource, ...] = ()
    start: float | None = None
    end: float | None = None


MediaSource = ImageSource | VideoSource
