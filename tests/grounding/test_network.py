"""The network and its losses against what the original code gave."""

import pytest
import torch
from safetensors.torch import load_file

from tests.grounding.scenes import FIXTURE
from vlmtune.architectures.tubedetr import TubeDetrConfig, TubeDetrModel
from vlmtune.architectures.tubedetr.losses import Targets, best_intervals, loss_terms, total_loss
from vlmtune.architectures.tubedetr.model import TubeDetrOutput
from vlmtune.findings import InputError

CASE = load_file(FIXTURE / "case.safetensors")
VIDEOS = [CASE["video_0"].transpose(0, 1), CASE["video_1"].transpose(0, 1)]
LAYERS = {"_0": 0, "": 1}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def model():
    model, report = TubeDetrModel.from_pretrained(FIXTURE, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.fixture(scope="module")
def output(model):
    with torch.no_grad():
        return model(VIDEOS, CASE["input_ids"], CASE["attention_mask"])


def test_outputs_match_the_original(output):
    real = CASE["frame_ids"] >= 0
    assert torch.equal(output.frame_mask, real)
    unpadded = ~CASE["memory_mask"][real]
    assert_close(output.memory[unpadded], CASE["memory"][real][unpadded])
    for suffix, layer in LAYERS.items():
        assert_close(output.boxes[layer][real], CASE[f"pred_boxes{suffix}"][real])
        assert_close(output.start_end_logits[layer][real], CASE[f"pred_sted{suffix}"][real])
        assert_close(output.time_attention[layer][real], CASE[f"time_attention{suffix}"][real])
    intervals = zip(CASE["frame_ids"].tolist(), best_intervals(output), strict=True)
    assert [[ids[first], ids[last] + 1] for ids, (first, last) in intervals] == CASE["pred_interval"].tolist()


def test_each_loss_matches_the_original(model, output):
    targets = Targets(
        CASE["inter_idx"], CASE["target_boxes"], torch.tensor([6, 6]), step_boxes=6, step_clips=2
    )
    terms = loss_terms(output, targets, sigma=1)
    for name in ("bbox", "giou", "sted", "guided_attn"):
        for suffix, layer in LAYERS.items():
            assert_close(terms[name][layer], CASE[f"loss_{name}{suffix}"])
    assert_close(total_loss(terms, model.config), CASE["loss"])


@torch.no_grad()
def test_clips_of_any_lengths_give_what_they_give_alone(model):
    clips = [VIDEOS[0][:length] for length in (6, 1, 4, 3)]
    text = [CASE[name][[0, 1, 1, 0]] for name in ("input_ids", "attention_mask")]
    together = model(clips, *text)
    for index, clip in enumerate(clips):
        alone = model([clip], *(each[index : index + 1] for each in text))
        assert_close(together.boxes[:, index, : len(clip)], alone.boxes[:, 0])
        assert best_intervals(together)[index] == best_intervals(alone)[0]


def test_an_interval_never_reaches_into_padding():
    logits = torch.tensor([[0.0, 0], [1, 0], [0, 1], [0, 50]])[None, None]
    output = TubeDetrOutput(
        torch.zeros(1, 1, 4, 4), logits, frame_mask=torch.tensor([[True, True, True, False]])
    )
    assert best_intervals(output) == [(1, 2)]


@pytest.mark.parametrize(
    "values", [{"fast_mode": "gating"}, {"no_tsa": True}, {"stride": 0}, {"nheads": 7}, {"dropout": "x"}]
)
def test_a_network_that_is_not_built_here_is_refused_by_name(values):
    with pytest.raises(InputError, match=next(iter(values))):
        TubeDetrConfig(**values)
