"""Each network against what its original code gave for the same weights and inputs."""

import pytest
import torch
from PIL import Image

from tests.architectures.checkpoints import MPT_CASES, PARITY, load_case
from vlmtune.architectures.phi3v.processor import Phi3VImageProcessor
from vlmtune.architectures.vision import SquareImageProcessor


def assert_matches(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MPT_CASES)
def test_mpt(name, attention):
    model, case = load_case(name, attn_implementation=attention)
    logits, loss = case.pop("logits"), case.pop("loss")
    output = model(**case)
    real = case["attention_mask"].bool()
    assert_matches(output.logits[real], logits[real])
    assert_matches(output.loss, loss)


@torch.no_grad()
def test_phi3v():
    model, case = load_case("phi3v")
    pictures = [Image.open(PARITY / f"phi3v/image_{number}.png") for number in (1, 2)]
    images = Phi3VImageProcessor.from_pretrained(PARITY / "phi3v")(pictures, return_tensors="pt")
    assert images["image_sizes"].tolist() == case["image_sizes"].tolist()
    assert images.pop("num_img_tokens").tolist() == case["num_img_tokens"].tolist()
    assert_matches(images["pixel_values"].mean((-1, -2)), case["tile_means"])
    assert_matches(images["pixel_values"][..., ::13, ::13], case["pixel_sample"])

    input_ids = case["input_ids"].clone()
    output = model(input_ids, labels=case["labels"], output_hidden_states=True, **images)
    assert torch.equal(input_ids, case["input_ids"])
    assert_matches(output.hidden_states[0], case["inputs_embeds"])
    assert_matches(output.logits[:, -16:], case["logits_last16"])
    assert_matches(output.loss, case["loss"])
    assert_matches(model(case["text_input_ids"]).logits, case["text_logits"])


@torch.no_grad()
def test_mplug_owl():
    model, case = load_case("mplug-owl")
    encoded = {
        "image": model.get_image_features(case["image"]),
        "video": model.get_video_features(case["video"].transpose(1, 2)),
    }
    for kind, features in encoded.items():
        assert_matches(features.last_hidden_state, case[f"{kind}_tower"])
        assert_matches(torch.stack(features.pooler_output), case[f"{kind}_abstractor"])
    assert_matches(model(case["image_input_ids"], pixel_values=case["image"]).logits, case["image_logits"])
    inputs = {"input_ids": case["input_ids"], "pixel_values": None, "video_pixel_values": case["video"]}
    assert_matches(model(**inputs).logits, case["logits"])
    assert torch.equal(model.generate(**inputs, max_new_tokens=6)[:, -6:], case["greedy_ids"])


@torch.no_grad()
def test_qwen_vl():
    model, case = load_case("qwen-vl")
    pixels = SquareImageProcessor(448)(Image.open(PARITY / "qwen-vl/image.png"))["pixel_values"]
    assert_matches(pixels[..., ::13, ::13], case["pixel_sample"])
    features = model.get_image_features(pixels)
    assert_matches(features.last_hidden_state[:, ::13], case["vit_sample"])
    assert_matches(torch.stack(features.pooler_output), case["tower_output"])

    real = case["attention_mask"].bool()
    spelt_path = case["input_ids"].masked_fill(case["input_ids"] == 62, 47)
    for input_ids in (case["input_ids"], spelt_path):
        output = model(input_ids, attention_mask=real.long(), labels=case["labels"], pixel_values=pixels)
        assert_matches(output.logits[real], case["logits"][real])
        assert_matches(output.loss, case["loss"])
    assert_matches(model(case["long_input_ids"], logits_to_keep=16).logits, case["long_logits_last16"])


@pytest.mark.parametrize(
    ("size", "tokens"),
    [((500, 500), 2509), ((640, 480), 1921), ((480, 640), 1933), ((1920, 1080), 2353), ((1000, 100), 1609)],
)
def test_phi3v_token_counts_at_sixteen_crops(size, tokens):
    for picture in (Image.new("RGB", size), torch.empty(3, *size[::-1], device="meta")):
        assert Phi3VImageProcessor()(picture)["num_img_tokens"] == [tokens]
