"""The options of MPT that no recorded case covers."""

import math

import pytest
import torch
from transformers import MptConfig, MptForCausalLM

from tests.architectures.checkpoints import MPT_CASES, PARITY, build, load, load_case, read_config
from vlmtune.architectures.mpt.positions import rotations

IDS = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))


def variant(case, attention=(), **changes):
    config = read_config(PARITY / "mpt" / case) | changes
    config["attn_config"].update(attention)
    return build(config)


def test_plain_alibi_equals_the_native_class():
    ours = variant("alibi-prefix", {"prefix_lm": False})
    native = MptForCausalLM(
        MptConfig(d_model=48, n_heads=6, n_layers=2, max_seq_len=32, vocab_size=64)
    ).eval()
    native.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(IDS).logits, native(IDS).logits, atol=1e-5, rtol=0)


def test_a_question_is_read_whole_but_no_answer_sees_a_later_one():
    model = load(PARITY / "mpt/alibi-prefix")
    spans = torch.tensor([[1, 1, 1, 1, 0, 0, 2, 2, 2, 2, 0, 0]])

    def moved_by(position):
        changed = IDS[:1].clone()
        changed[0, position] = (changed[0, position] + 1) % 64
        difference = model(changed, span_ids=spans).logits - model(IDS[:1], span_ids=spans).logits
        return difference[0].abs().amax(-1).nonzero().flatten().tolist()

    assert moved_by(3) == list(range(12))
    assert moved_by(5) == list(range(5, 12))
    assert moved_by(9) == list(range(6, 12))


def test_a_prefix_lm_must_be_told_its_prefix():
    with pytest.raises(ValueError, match="prefix_mask"):
        load(PARITY / "mpt/alibi-prefix")(IDS)


def test_generation_takes_the_prompt_as_prefix():
    model, ids = load(PARITY / "mpt/alibi-prefix"), IDS[:1]
    for _ in range(6):
        logits = model(ids, prefix_mask=(torch.arange(ids.shape[1]) < 12)[None]).logits
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
    output = model.generate(IDS[:1], max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    assert torch.equal(output.sequences, ids)
    torch.testing.assert_close(output.logits[-1], logits[:, -1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", MPT_CASES)
def test_a_padded_row_generates_the_same_with_and_without_a_cache_or_padding(name):
    model, mask = load(PARITY / name), torch.ones_like(IDS)
    mask[1, :4] = 0
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    alone = torch.stack(model.generate(IDS[1:, 4:], **options).logits)
    for use_cache in (True, False):
        batched = model.generate(IDS, attention_mask=mask, use_cache=use_cache, **options)
        torch.testing.assert_close(torch.stack(batched.logits)[:, 1:], alone, atol=1e-4, rtol=0)


def test_learned_positions_end_generation_and_refuse_longer_input():
    model = load(PARITY / "mpt/learned-qkln")
    longest = model.generate(IDS, max_new_tokens=100)
    assert longest.shape[1] == 33
    with pytest.raises(ValueError, match="max_seq_len is 32"):
        model(longest)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("option", ["attn_pdrop", "resid_pdrop", "emb_pdrop"])
def test_dropout_acts_in_training_only_and_backward_works(option, attention):
    model, case = load_case("mpt/alibi-prefix", attn_implementation=attention, **{option: 0.1})
    del case["logits"]
    plain = case.pop("loss").item()
    assert model(**case).loss.item() == pytest.approx(plain, abs=1e-4)
    torch.manual_seed(0)
    loss = model.train()(**case).loss
    loss.backward()
    assert loss.item() != pytest.approx(plain, abs=1e-4)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_embedding_fraction_scales_only_the_gradient():
    whole, quarter = (variant("mqa-seqid", embedding_fraction=fraction) for fraction in (1.0, 0.25))
    losses = [model(IDS, labels=IDS).loss for model in (whole, quarter)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(quarter.transformer.wte.weight.grad, whole.transformer.wte.weight.grad / 4)


@pytest.mark.parametrize(
    ("options", "length", "base", "stretch", "decays"),
    [
        ({"rope_impl": "dail"}, 20, 500, 1, False),
        (
            {"rope_impl": "dail", "rope_dail_config": {"type": "xpos", "xpos_scale_base": 16}},
            20,
            500,
            1,
            True,
        ),
        ({"rope_hf_config": {"type": "linear", "factor": 4.0}}, 20, 500, 4, False),
        ({"rope_hf_config": {"type": "dynamic", "factor": 2.0}}, 20, 500, 1, False),
        ({"rope_hf_config": {"type": "dynamic", "factor": 2.0}}, 64, 500 * 3 ** (8 / 6), 1, False),
    ],
)
def test_rotary_variants_follow_their_formulas(options, length, base, stretch, decays):
    """The score of a unit query and key in one plane depends only on their distance."""
    config = variant("rope-gqa", options).config
    (query_cos, query_sin), (key_cos, key_sin) = rotations(config, torch.arange(length)[None])
    scores = query_cos[0, 0, 17] * key_cos[0, 0, 5] + query_sin[0, 0, 17] * key_sin[0, 0, 5]
    expected = [
        math.cos(12 / stretch * base ** (-2 * plane / 8)) * ((2 * plane + 3.2) / 11.2) ** (decays * 12 / 16)
        for plane in range(4)
    ]
    assert scores.tolist() == pytest.approx(expected * 2, abs=1e-5)
