"""Batches, several media in a row, and generation, for the three models that see."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.architectures.checkpoints import PARITY, load, load_processor, write_checkpoint
from vlmtune.architectures.mplug_owl.tower import TimeConv
from vlmtune.architectures.qwen_vl.tower import PoolAttention, sinusoid_table

NOISE = np.random.default_rng(0).integers(256, size=(5, 90, 120, 3), dtype=np.uint8)
PICTURES = [Image.fromarray(NOISE[0]), Image.fromarray(NOISE[1, :, :30]), Image.fromarray(NOISE[2, :20])]
RECORD = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module", params=["phi3v", "mplug-owl", "qwen-vl"])
def folder(request, tmp_path_factory):
    return write_checkpoint(request.param, tmp_path_factory.mktemp(request.param))


def encode(processor, rows, padding_side="left"):
    """A row is a list of pictures, clips and strings."""

    def part(item):
        kind = "text" if isinstance(item, str) else "video" if isinstance(item, np.ndarray) else "image"
        return {"type": kind, kind: item}

    dialogues = [[{"role": "user", "content": [part(item) for item in row]}] for row in rows]
    padding = {"padding": True, "padding_side": padding_side}
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": padding}
    return processor.apply_chat_template(dialogues, add_generation_prompt=True, **options)


def generated_logits(model, inputs, **options):
    return torch.stack(model.generate(**inputs, **RECORD, **options).logits, dim=1)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_batch_generates_what_its_rows_do_alone_and_without_a_cache(folder):
    model, processor = load(folder), load_processor(folder)
    rows = [[*PICTURES[:2], "What differs?"], ["No picture."], ["This", PICTURES[2], "one"]]
    if hasattr(processor, "video_processor"):
        rows.append([NOISE[:4], PICTURES[0], NOISE[2:], NOISE[:1], "And now?"])
    alone = torch.cat([generated_logits(model, encode(processor, [row])) for row in rows])
    for use_cache in (True, False):
        assert_close(generated_logits(model, encode(processor, rows), use_cache=use_cache), alone)


def test_beam_search_copies_the_media(folder):
    inputs = encode(load_processor(folder), [[PICTURES[0], "Which?"], [PICTURES[1], "And this?"]])
    model = load(folder)
    cached, plain = (
        model.generate(**inputs, num_beams=2, max_new_tokens=3, use_cache=on) for on in (True, False)
    )
    assert torch.equal(cached, plain)


def test_the_second_medium_has_features_of_its_own(folder):
    model, processor = load(folder), load_processor(folder)
    first, second = (
        (NOISE[:2], NOISE[2:4]) if hasattr(processor, "video_processor") else map(Image.fromarray, NOISE[:2])
    )
    twice, both = (model(**encode(processor, [[first, other]])).logits[:, -1] for other in (first, second))
    assert (twice - both).abs().max() > 1e-3


def test_features_can_stand_in_for_pixels_and_must_fit_their_slots(folder):
    model, inputs = load(folder), dict(encode(load_processor(folder), [[*PICTURES[:2], "Which?"]]))
    expected = model(**inputs).logits
    features = model.get_image_features(
        inputs.pop("pixel_values"), image_sizes=inputs.pop("image_sizes", None)
    )
    kept = torch.tensor([3, expected.shape[1] - 1])
    assert_close(
        model(**inputs, mm_encoder_outputs={"image": features}, logits_to_keep=kept).logits, expected[:, kept]
    )
    features.pooler_output = features.pooler_output[:1]
    for encoded in ({"image": features}, None):
        with pytest.raises(ValueError, match="Image features and image tokens do not match"):
            model(**inputs, mm_encoder_outputs=encoded)


def test_checkpointing_in_bf16_gives_the_same_gradients(folder):
    """Checkpointing makes the frozen embeddings a leaf, which an in-place merge would refuse."""
    processor = load_processor(folder)
    inputs = encode(
        processor, [[NOISE[:3] if hasattr(processor, "video_processor") else PICTURES[0], "Which?"]]
    )
    gradients = []
    for checkpointing in (False, True):
        model = load(folder, dtype=torch.bfloat16).train()
        model.get_input_embeddings().requires_grad_(False)
        if checkpointing:
            model.activation_checkpointing_enable()
            model.enable_input_require_grads()
        torch.manual_seed(0)
        model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    assert any("vis" in name for name in gradients[0])
    torch.testing.assert_close(*gradients)


def test_phi3v_keeps_its_image_when_generation_outgrows_the_short_factors(tmp_path):
    inputs = encode(
        load_processor(write_checkpoint("phi3v", tmp_path)), [[PICTURES[0], "Which?"], ["Short."]]
    )
    limit = inputs["input_ids"].shape[1] + 2
    model = load(write_checkpoint("phi3v", tmp_path / "short", original_max_position_embeddings=limit))
    assert_close(generated_logits(model, inputs), generated_logits(model, inputs, use_cache=False))


def test_qwen_keeps_the_prompts_rotary_base_past_seq_length():
    model, ids = load(PARITY / "qwen-vl"), torch.arange(61)[None] % 50
    output = model.generate(ids, **RECORD)
    assert_close(
        torch.stack(output.logits, dim=1), generated_logits(model, {"input_ids": ids}, use_cache=False)
    )
    cache = model(ids).cache
    assert_close(model(output.sequences[:, 61:-1], cache=cache).logits[:, -1], output.logits[-1])


def test_qwen_pool_splits_heads_as_torch_does():
    theirs, ours = nn.MultiheadAttention(256, 2, batch_first=True), PoolAttention(256)
    ours.load_state_dict(theirs.state_dict())
    inputs = torch.randn(2, 3, 256), torch.randn(2, 5, 256), torch.randn(2, 5, 256)
    assert_close(ours(*inputs), theirs(*inputs)[0])
    assert_close(sinusoid_table(16, 128), load(PARITY / "qwen-vl").transformer.visual.attn_pool.pos_embed)


def test_the_time_convolution_equals_conv3d_without_calling_it():
    layer, clips = TimeConv(6), torch.randn(2, 4, 9, 6)
    expected = nn.Conv3d.forward(layer, clips.permute(0, 3, 1, 2)[..., None])[..., 0].permute(0, 2, 3, 1)
    with torch.profiler.profile() as profile:
        assert_close(layer(clips), expected)
    assert not [event.name for event in profile.events() if "conv" in event.name]


def test_mplug_owl_takes_the_originals_loss_masks():
    model, ids = load(PARITY / "mplug-owl"), torch.tensor([[1, 5, *[-1] * 7, 9, 10, 11, 0]])
    pixels = torch.randn(1, 3, 42, 42)
    masks = {
        "non_padding_mask": (ids[:, 1:] != 0).long(),
        "non_media_mask": (ids[:, 1:] >= 0).long(),
        "prompt_mask": (torch.arange(12) > 8).long()[None],
    }
    output = model(ids, pixel_values=pixels, labels=ids, num_images=torch.tensor([1]), **masks)
    assert_close(output.loss, nn.functional.cross_entropy(output.logits[0, 9:11], ids[0, 10:12]))


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_end|>"])
def test_qwen_stops_at_the_chatml_tokens_that_its_generation_config_omits(stop, tmp_path):
    model, processor = load(write_checkpoint("qwen-vl", tmp_path)), load_processor(tmp_path)
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    (token,) = processor.tokenizer.encode(stop)
    generated = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, sequence_bias=[[[token], 100.0]])
    assert generated.tolist() == [[5, 6, token]]
