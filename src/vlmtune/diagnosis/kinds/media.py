"""Image or video placeholders in the text that do not match the features to put there."""

from __future__ import annotations

import math
import re

import torch

from .. import messages
from ..evidence.ledger import tensors_in
from ..evidence.lineage import Drop
from ..evidence.watcher import Placeholders
from ..places import MODULE_CALL, Place
from ..report import Report, blame
from .failure import Failure

_SIZE_COMPLAINTS = ("shape mismatch", "must match the size", "must match the existing size", "masked_scatter")
_ABOUT_MEDIA = re.compile(r"(?i)image|video|placeholder|patch|visual|vision|frames")
_FEATURE_NAMES = ("image_features", "video_features", "image_embeds", "video_embeds")
_PIXEL_NAMES = ("pixel_values", "images", "pixel_values_videos", "videos", "input_features", "pixels")


def detect(failure: Failure) -> Report | None:
    """Models fail in the write that fills the placeholders, or in a check or a loop of their own wording."""
    if failure.says(*_SIZE_COMPLAINTS) and _from_the_write(failure):
        return explain(failure)
    recent = _recent(failure)
    if not recent or isinstance(failure.error, (TypeError, KeyError, OSError, AttributeError, NameError)):
        return None
    if failure.attempt is None:
        is_about_media = bool(_ABOUT_MEDIA.search(failure.message)) or _has_named_media(failure)
    else:
        ran_out = failure.says("out of bounds for dimension 0") and len(failure.attempt.tensors) == 1
        is_about_media = _has_named_media(failure) and (ran_out or failure.says(*_SIZE_COMPLAINTS))
    # A comprehension has a frame of its own before Python 3.12.
    raised_in = next((f.code for f in failure.place.lines if "comp>" not in f.code.co_name), None)
    counted_here = any(frame.code is raised_in for found in recent for frame in found.event.place.lines[:1])
    lost_some = any(_lost(drop, found.token) > 0 for found in recent for drop in found.drops)
    return explain(failure) if is_about_media and (counted_here or lost_some) else None


def _recent(failure: Failure) -> list[Placeholders]:
    since = failure.watcher.graph.last_backward_clock
    return [found for found in reversed(failure.watcher.placeholders) if found.event.clock > since]


def _has_named_media(failure: Failure) -> bool:
    return bool(tensors_in([failure.variables(name) for name in _PIXEL_NAMES + _FEATURE_NAMES]))


def _lost(drop: Drop, token: int) -> int:
    return _count(drop.before, token) - _count(drop.after, token)


def _counts_in_own_words(failure: Failure, slots: int) -> tuple[int, int] | None:
    numbers = [int(number) for number in re.findall(r"\b\d+\b", failure.message)]
    others = [number for number in numbers if number != slots]
    return (slots, others[0]) if slots in numbers and len(others) == 1 and failure.attempt is None else None


def _from_the_write(failure: Failure) -> tuple[Placeholders, int, int] | None:
    """The placeholders that a failing write was to fill, their number, and that of the features."""
    attempt = failure.op
    if not attempt or not attempt.name.lstrip("_").startswith(("index_put", "masked_scatter", "index_copy")):
        return None
    target, *indices, features = attempt.tensors
    records = [failure.watcher.ledger.get(index) for index in indices]
    found = next((record.placeholder for record in records if record and record.placeholder), None)
    if found is None or not target.is_floating_point() or target.dim() < 2:
        return None
    index, width = indices[0], target.shape[-1]
    if attempt.name.startswith("masked_scatter"):
        slots = int(index.expand_as(target).sum()) // width
    else:
        slots = int(index.sum()) if index.dtype is torch.bool else index.numel()
    return (found, slots, features.numel() // width) if features.shape[-1:] == (width,) else None


def _count(ids: torch.Tensor, token: int) -> int:
    return int((ids == token).sum())


def explain(failure: Failure) -> Report | None:
    watcher = failure.watcher
    written, counts = _from_the_write(failure), messages.media_counts(failure.message)
    since = watcher.graph.last_backward_clock
    recent = _recent(failure)
    if written:
        found, counts = written[0], written[1:]
    elif recent:
        fitting = [found for found in recent if counts and _count(found.ids, found.token) == counts[0]]
        found = (fitting or recent)[0]
        counts = counts or _counts_in_own_words(failure, _count(found.ids, found.token))
    else:
        cause = "The text given here has another number of placeholders than its media need."
        fix = "Put one mark in the text for each image or video, and do not truncate through them."
        user = failure.place.user_line()
        return blame("media-mismatch", failure.place.from_frame(user) if user else failure.place, cause, fix)
    slots, features = counts or (_count(found.ids, found.token), None)
    for tensor in tensors_in([failure.variables(name)[:1] for name in _FEATURE_NAMES]):
        if tensor.dim() > 1 and tensor.numel() == features:  # some models' messages count elements
            features = tensor.numel() // tensor.shape[-1]
    cause = f"The text has {slots} placeholders (token {found.token})"
    cause += f" for {features} features." if features is not None else ", which the media do not match."
    pixels = _pixels(failure)
    pixels_made = None if pixels is None else _source_of(failure, pixels)
    related = [
        (failure.place, "compared here"),
        (found.made.place, "the ids are made here"),
        (pixels_made, "the media are made here"),
    ]

    def report(place: Place | None, detail: str, fix: str) -> Report:
        return blame("media-mismatch", place, f"{cause} {detail}", fix, related)

    for drop in found.drops if features is None or slots < features else ():
        lost = _lost(drop, found.token)
        if lost > 0:
            fix = "Keep every placeholder: raise the length limit, use smaller images, or leave the row out."
            return report(drop.event.place, f"This line removed {lost} of them.", fix)
    shrinks = [shrink for shrink in watcher.lineage.shrinks.values() if shrink.event.clock > since]
    for shrink in (
        sorted(shrinks, key=lambda shrink: shrink.event.clock) if features and slots > features else ()
    ):
        before, after = math.prod(shrink.before), math.prod(shrink.after)
        in_the_data = not shrink.event.place.has(MODULE_CALL) and len(shrink.before) >= 4
        if (features or 0) * before == slots * after or (
            in_the_data and shrink.before[-2:] == shrink.after[-2:]
        ):
            detail = f"This line cut a tensor of shape {list(shrink.before)} to {list(shrink.after)}."
            return report(shrink.event.place, detail, "Keep these features, or write fewer placeholders.")
    if (
        features
        and pixels is not None
        and slots > features
        and _runs(found) * features == slots * len(pixels)
    ):
        detail = f"The placeholders stand for {_runs(found)} media, and this line supplies {len(pixels)}."
        return report(pixels_made, detail, "Pass one image or video for each mark in the text.")
    fix = (
        "Write as many placeholders for each image as the model makes features from it (the model's own"
        " processor does so), and one mark for each image. If the text is truncated here, raise the limit."
    )
    made = watcher.workers.origin(found.made, "low" if found.token < 0 else "high", abs(found.token))
    return report(made, "The ids were made here.", fix)


def _runs(found: Placeholders) -> int:
    """How many unbroken stretches of placeholders there are."""
    marked = (found.ids == found.token).int()
    return int((torch.nn.functional.pad(marked, (1, 0)).diff() == 1).sum())


def _pixels(failure: Failure) -> torch.Tensor | None:
    named = [tensor for name in _PIXEL_NAMES for tensor in tensors_in(failure.variables(name))]
    given = tensors_in([*failure.variables("args"), *failure.variables("kwargs")], depth=4)
    floats = [t for t in named + given if t.is_floating_point() and not t.requires_grad and t.dim() > 1]
    return floats[0] if floats else None


def _source_of(failure: Failure, pixels: torch.Tensor) -> Place | None:
    record = failure.watcher.ledger.get(pixels)
    if record is None:
        return None
    return record.dtype_from.place if record.made.op == "_to_copy" else record.made.place
