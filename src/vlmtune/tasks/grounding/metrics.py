"""How well a predicted tube matches the true one, as VidSTG and HC-STVG measure it."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from vlmtune.data.grounding_sample import Track

THRESHOLDS = (0.3, 0.5)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, for boxes as x, y, width and height."""
    low = np.maximum(first[:, :2], second[:, :2])
    high = np.minimum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    shared = (high - low).clip(min=0).prod(1)
    return shared / (first[:, 2:].prod(1) + second[:, 2:].prod(1) - shared)


def score_tube(predicted: Track, interval: range, truth: Track, true_interval: range) -> dict[str, float]:
    """`predicted` has a box for every frame that the model saw, and only those frames count."""
    both = range(max(interval.start, true_interval.start), min(interval.stop, true_interval.stop))
    either = range(min(interval.start, true_interval.start), max(interval.stop, true_interval.stop))
    in_both, in_either, in_truth = (
        (predicted.frames >= frames.start) & (predicted.frames < frames.stop)
        for frames in (both, either, true_interval)
    )
    overlaps = np.zeros(len(predicted.frames))
    overlaps[in_truth] = box_iou(predicted.boxes[in_truth], truth.at(predicted.frames[in_truth]))
    return {
        "tiou": len(both) / len(either),
        "viou": float(overlaps[in_both].sum() / max(1, in_either.sum())),
        "gt_viou": float(overlaps.sum() / max(1, in_truth.sum())),
    }


def summarize(tubes: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Means of `score_tube`'s results: over all of them, and then for each `question_type`."""
    scores = _means(tubes) if tubes else {}
    for kind in sorted({tube["question_type"] for tube in tubes if tube.get("question_type")}):
        means = _means([tube for tube in tubes if tube.get("question_type") == kind])
        scores |= {f"{kind}_{name}": value for name, value in means.items()}
    return scores


def _means(tubes: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    return {
        "m_viou": fmean(tube["viou"] for tube in tubes),
        "m_tiou": fmean(tube["tiou"] for tube in tubes),
        **{f"viou@{least}": fmean(tube["viou"] > least for tube in tubes) for least in THRESHOLDS},
        "m_gt_viou": fmean(tube["gt_viou"] for tube in tubes),
    }
