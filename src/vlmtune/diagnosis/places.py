"""Where in a program something happened, and which of its lines deserves the blame."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, Callable, NamedTuple

USER, LIBRARY = "user", "library"
# Frames of torch are never blamed, but these few say what kind of call a line made.
MODULE_CALL, CHECKPOINT = "module-call", "checkpoint"
_HIDDEN, _BOTTOM = "hidden", "bottom"

OWN_FOLDER = str(PurePath(__file__).parent) + os.sep
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, str(PurePath(os.__file__).parent) + os.sep)
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "transformers_modules"}
_MAX_PLACES = 200_000


class Frame(NamedTuple):
    file: str
    line: int
    role: str
    code: Any = None  # the code object, unless the frame is another rank's


def _role(code: CodeType) -> str:
    file, name = code.co_filename, code.co_name
    if file.startswith(OWN_FOLDER):
        return _BOTTOM if name == "_run_as_main" else _HIDDEN
    if file.startswith("<"):
        typed_in = name == "<module>" or file.startswith(("<stdin", "<ipython", "<python-input"))
        return USER if typed_in and not file.startswith("<frozen") else _HIDDEN
    path = PurePath(file)
    torch_folder = getattr(sys.modules.get("torch"), "__path__", [os.devnull])[0]
    if file.startswith(torch_folder + os.sep):
        if path.parts[-2:] == ("utils", "checkpoint.py"):
            return CHECKPOINT
        return MODULE_CALL if (path.name, name) == ("module.py", "_call_impl") else _HIDDEN
    if _LIBRARY_FOLDERS.intersection(path.parts):
        return LIBRARY
    return _HIDDEN if file.startswith(_STANDARD_LIBRARY) else USER


class Place:
    """A call stack, innermost frame first, and the path of the module that was running."""

    __slots__ = ("frames", "in_checkpoint", "lines", "module")

    def __init__(
        self, frames: Iterable[Frame], module: str | None = None, outer: Place | None = None
    ) -> None:
        self.frames: tuple[Frame, ...] = tuple(frames)
        self.lines: tuple[Frame, ...] = tuple(frame for frame in self.frames if frame.role in (USER, LIBRARY))
        self.in_checkpoint: bool = self.has(CHECKPOINT)
        self.module = module
        if outer:
            self.frames += outer.frames
            self.lines += outer.lines
            self.in_checkpoint |= outer.in_checkpoint

    def user_line(self) -> Frame | None:
        return next((frame for frame in self.lines if frame.role == USER), None)

    def culprit(self) -> Frame | None:
        """The innermost line, unless it is in a library's helper that the user called directly."""
        user = self.user_line()
        if user is None or user is self.lines[0]:
            return self.lines[0] if self.lines else None
        between = self.frames[: self.frames.index(user)]
        between = between[between.index(self.lines[0]) :]
        return self.lines[0] if any(map(_runs_a_model, between)) else user

    def outside(self, role: str) -> Place:
        """The place from which the innermost frame with this role was called."""
        for depth, frame in enumerate(self.frames):
            if frame.role == role:
                return Place(self.frames[depth + 1 :])
        return self

    def outside_function(self) -> Place | None:
        """The place from which the innermost custom autograd Function was applied, if one is running."""
        for depth, frame in enumerate(self.frames):
            if frame.code.co_name == "forward" and frame.code.co_varnames[:1] != ("self",):
                return Place(self.frames[depth + 1 :])
        return None

    def outside_models(self) -> Place:
        """The place from which the outermost module was called."""
        calls = [depth for depth, frame in enumerate(self.frames) if frame.role == MODULE_CALL]
        return Place(self.frames[calls[-1] + 1 :]) if calls else self

    def from_frame(self, frame: Frame) -> Place:
        return self if frame == self.lines[0] else Place(self.frames[self.frames.index(frame) :])

    def has(self, role: str) -> bool:
        return any(frame.role == role for frame in self.frames)

    def same_lines(self, other: Place) -> bool:
        return len(self.lines) == len(other.lines) and all(
            a.line == b.line and a.code is b.code for a, b in zip(self.lines, other.lines)
        )


def _runs_a_model(frame: Frame) -> bool:
    name = PurePath(frame.file).name
    return frame.role == MODULE_CALL or name.startswith("modeling_") or name == "trainer.py"


def place_in(code: CodeType, line: int) -> Place:
    return Place([Frame(code.co_filename, line, _role(code), code)])


class Anchor(NamedTuple):
    """A frame that stays on the stack for many operations: the call of a module, or of backward."""

    frame: FrameType
    place: Place
    module: str | None


class Places:
    """Makes one Place for each distinct stack, so that a long run stores no more than a short one."""

    def __init__(self) -> None:
        # Keyed by id, since hashing a code object reads all of it. The value keeps the id taken.
        self._roles: dict[int, tuple[str, CodeType]] = {}
        self._known: dict[tuple, Place] = {}
        self.on_new: Callable[[Place], None] | None = None

    def role(self, code: CodeType) -> str:
        if id(code) not in self._roles:
            self._roles[id(code)] = (_role(code), code)
        return self._roles[id(code)][0]

    def at(self, frame: FrameType | None, anchor: Anchor | None) -> Place:
        """The place of a running frame. Only the frames inside the anchor's have to be read."""
        roles = self._roles
        end, outer, module = anchor or (None, None, None)
        key: tuple = ()
        while frame is not end and frame is not None:
            code = frame.f_code
            known = roles.get(id(code))
            role = known[0] if known else self.role(code)
            if role is not _HIDDEN:
                if role is _BOTTOM:
                    break
                key += (id(code), 0 if role is MODULE_CALL else frame.f_lineno)
            frame = frame.f_back
        if frame is not end:
            outer = None
        elif outer and not key and outer.module == module:
            return outer
        place = self._known.get((key, outer, module))
        if place is None:
            if len(self._known) > _MAX_PLACES:
                self._known.clear()
            stack = ((roles[code][1], line) for code, line in zip(key[::2], key[1::2]))
            place = self._known[key, outer, module] = Place(self._frames(stack), module, outer)
            if self.on_new:
                self.on_new(place)
        return place

    def of(self, stack: Iterable[tuple[CodeType, int]], module: str | None = None) -> Place:
        return Place(self._frames(stack), module)

    def _frames(self, stack: Iterable[tuple[CodeType, int]]) -> Iterator[Frame]:
        for code, line in stack:
            role = self.role(code)
            if role is _BOTTOM:
                break
            if role is not _HIDDEN:
                yield Frame(code.co_filename, line, role, code)


class Event(NamedTuple):
    """One operation. In a backward pass, `place` is that of the forward operation being differentiated."""

    place: Place
    op: str
    clock: int
    backward: bool = False
