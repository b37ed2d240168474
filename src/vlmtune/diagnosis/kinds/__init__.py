"""One module for each kind of failure: from the evidence to a report."""

from __future__ import annotations

from typing import Callable

from .. import logs, messages
from ..evidence.watcher import Watcher
from ..report import Report, blame
from . import checkpoint, distributed, dtype, freed, index, inplace, media, memory, no_grad, non_finite
from .failure import Failure

_EXPLAINERS: dict[str, Callable[[Failure], Report | None]] = {
    "inplace-saved": inplace.explain_saved,
    "inplace-leaf": inplace.explain_leaf,
    "graph-freed": freed.explain,
    "checkpoint-recompute": checkpoint.explain,
    "no-grad-path": no_grad.explain,
    "media-mismatch": media.explain,
    "out-of-memory": memory.explain,
    "dtype": dtype.explain,
    "non-finite": non_finite.explain,
    "index-range": index.explain,
    "distributed": distributed.explain,
}
# For messages that name no kind, these ask the evidence alone.
_DETECTORS = (
    checkpoint.detect,
    media.detect,
    index.explain,
    dtype.detect,
    non_finite.detect,
    distributed.detect,
)


def explain(error: BaseException, watcher: Watcher) -> Report | None:
    """Explain an error or, failing that, the ones in whose handling it was raised."""
    first = link = error
    seen: set[int] = set()
    while id(link) not in seen:
        seen.add(id(link))
        report = _explain_one(Failure(link, watcher))
        if report:
            return report
        link = link.__cause__ or link.__context__ or first
    lasting = watcher.damage.lasting()
    return blame(
        "unknown",
        None,
        "This is not a failure that the doctor knows.",
        "Start from the traceback.",
        [
            (Failure(error, watcher).place, "raised here"),
            (lasting and lasting.event.place, "earlier, a value that is not finite appeared here"),
        ],
    )


def _explain_one(failure: Failure) -> Report | None:
    kinds = messages.kinds_in(failure.message)
    if failure.says("Traceback (most recent call last)"):  # passed on as text from another process
        return logs.explain(str(failure.error)) if kinds else None
    # Running out of images to put into the text shows as an index error.
    first = [media.detect] if kinds == ["index-range"] else []
    for explainer in (*first, *(_EXPLAINERS[kind] for kind in kinds), *_DETECTORS):
        report = explainer(failure)
        if report:
            return report
    if kinds:
        cause = "The message is of this kind, but its cause lies outside what the doctor saw."
        fix = "The doctor watches the main thread only: run the failing code there, and from its start."
        return blame(kinds[0], None, cause, fix, [(failure.place, "raised here")])
    return None
