"""Frame sampling and scores against what the original's VidSTG evaluator gave."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.grounding.scenes import FIXTURE
from vlmtune.data.grounding_clips import sample_frames
from vlmtune.data.grounding_sample import Track
from vlmtune.tasks.grounding.metrics import score_tube, summarize


def test_frames_and_scores_match_the_original():
    case = json.loads((FIXTURE / "metrics.json").read_text())
    tubes = []
    for video in case["annotations"]["videos"]:
        name = str(video["video_id"])
        expected = case["expected"]["per_video"][name]
        clip = range(video["start_frame"], video["end_frame"])
        frames = sample_frames(clip, video["fps"], case["settings"]["fps"], case["settings"]["video_max_len"])
        assert frames.tolist() == expected["frame_ids"]

        corners = np.array([case["predictions"][f"{name}_{frame}"]["boxes"][0] for frame in frames], float)
        predicted = Track(frames, np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]))
        boxes = case["annotations"]["trajectories"][video["original_video_id"]][str(video["target_id"])]
        truth = Track(np.array(list(map(int, boxes))), np.array([entry["bbox"] for entry in boxes.values()]))
        true_interval = range(video["tube_start_frame"], video["tube_end_frame"])
        scores = score_tube(predicted, range(*case["video_predictions"][name]["sted"]), truth, true_interval)
        assert scores == pytest.approx({key: expected[key] for key in ("tiou", "viou", "gt_viou")}, abs=1e-6)
        tubes.append(scores | {"question_type": video["qtype"]})

    summary = summarize(tubes)
    for name, value in case["expected"]["summary"].items():
        kind, score = name.split("_", 1)
        if not score.startswith("gt_viou@"):
            assert summary[name if "@" in score else f"{kind}_m_{score}"] == pytest.approx(value, abs=1e-6)
    assert summary["m_viou"] == pytest.approx(
        (summary["declarative_m_viou"] + summary["interrogative_m_viou"]) / 2
    )


@given(st.integers(0, 500), st.integers(1, 500), st.floats(1, 60), st.floats(0.1, 100), st.integers(2, 50))
def test_sampled_frames_rise_from_the_clips_first_and_stay_inside_it(start, length, video_fps, fps, most):
    frames = sample_frames(range(start, start + length), video_fps, fps, most)
    assert frames[0] == start and frames[-1] < start + length
    assert len(frames) <= most and (np.diff(frames) > 0).all()
