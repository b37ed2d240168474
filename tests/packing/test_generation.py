"""Answers with a shared prefill, against stock `generate` on one prompt at a time."""

import functools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.families import compare, oracle
from tests.families.rows import VIDEO_ROWS, row, write_rows
from tests.families.tiny import FAMILIES, tiny_model
from tests.steps import encoded
from vlmtune import Settings
from vlmtune.tasks.chat import ChatTask
from vlmtune.vlm.building import build_vlm
from vlmtune.vlm.model import VLM
from vlmtune.vlm.prefill import prefill_batches, prefix_lengths
from vlmtune.vlm.sampling import Draft, Sampler, Sampling
from vlmtune.vlm.tower import Tower

SAMPLED = ("idefics3", "qwen2_5_vl", "gemma3", "mllama", "text", "qwen3_5")
every_family = pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in SAMPLED else pytest.mark.exhaustive) for name in FAMILIES],
)
TEXT = [row("what is this", "red"), row("what is this", "blue", "and what is this", "red")]
PICTURES = [
    *(
        row(f"<image>{question}", "red", image="a.png")
        for question in ("what", "what is this", "is this red")
    ),
    row("<image>what is this", "red", image="b.png"),
    row("what is this<image>", "red", image="a.png"),
]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @functools.cache
    def prepare(family):
        rows = TEXT + PICTURES * (family != "text") + VIDEO_ROWS[:1] * FAMILIES[family][2]
        data = write_rows(tmp_path_factory.mktemp("rows"), rows)
        task = ChatTask(Settings(model_id=tiny_model(family), **compare.QUICK))
        sequences = [example.sequences[-1] for example in encoded(task, data)]
        prompts = [task.tokenizer.prompt(each.sample, each.turns - 1, each.media) for each in sequences]
        return build_vlm(task.load(training=False), sequences), prompts, rows, data.parent

    return prepare


@every_family
def test_batched_answers_and_their_probabilities_are_stock_generates(prepared, family):
    vlm, prompts, rows, folder = prepared(family)
    model, processor = compare.stock_model(family), oracle.load_processor(tiny_model(family))
    stops = vlm.model.preprocessor.end_tokens(vlm.network)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for record, found in zip(rows, vlm.generate(prompts, Sampling(5)), strict=True):
        inputs = oracle.stock_inputs(processor, record, folder, turns=-1, as_prompt=True)
        stock = model.generate(**inputs, max_new_tokens=5, eos_token_id=stops, **options)
        assert found.ids == stock.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        expected = torch.cat(stock.logits).log_softmax(-1).amax(-1)
        assert found.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@every_family
def test_samples_depend_on_neither_batch_nor_path_and_are_scored_as_they_were_drawn(prepared, family):
    vlm, prompts, _, _ = prepared(family)
    plain, prompts = VLM(Tower(vlm.model), fast=False), [prompts[-1], prompts[-1], prompts[1]]
    together = vlm.generate(prompts, Sampling(6, temperature=1, seed=3))
    alone = plain.generate(prompts, Sampling(6, batch_size=1, temperature=1, seed=3))
    assert [each.ids for each in together] == [each.ids for each in alone]
    assert together[0].ids != together[1].ids
    sequences = [
        prompt.followed_by(each.ids[: 3 + n])
        for n, (prompt, each) in enumerate(zip(prompts, together, strict=True))
    ]
    for path in (vlm, plain):
        with torch.no_grad():
            scored = path.group_logprobs(path.collate_group(sequences)).split()
        for index, (values, drawn) in enumerate(zip(scored, together, strict=True)):
            assert values.tolist() == pytest.approx(drawn.logprobs[: 3 + index], abs=1e-4)


def test_questions_about_one_picture_share_its_prefill(prepared):
    vlm, prompts, _, _ = prepared("idefics3")
    asked, tokens = prompts[2:5] * 2, []
    with vlm.model.blocks[0].register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape[:2].numel())):
        vlm.generate(asked, Sampling(1))
    assert sum(tokens) < 0.5 * sum(prompt.length for prompt in asked)


key_rows = st.lists(st.sampled_from([-2, -1, 5, 6]), min_size=1, max_size=25).map(np.array)


@given(st.lists(key_rows, min_size=1, max_size=12), st.integers(1, 6))
def test_each_prompt_is_in_one_batch_behind_a_prefix_that_holds_all_its_media(keys, size):
    seen = []
    for batch in prefill_batches(keys, size):
        assert sum(len(cluster.members) for cluster in batch) <= size
        for cluster, length in zip(batch, prefix_lengths(batch), strict=True):
            seen += cluster.members
            for member in cluster.members:
                assert length and keys[member][:length].tolist() == keys[cluster.members[0]][:length].tolist()
                assert (keys[member][length:] >= 0).all()
    assert sorted(seen) == list(range(len(keys)))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [4, 0, 2, 1]),
        ({"temperature": 0.5}, [16, 0, 4, 1]),
        ({"temperature": 1, "top_k": 2}, [4, 0, 2, 0]),
        ({"temperature": 1, "top_p": 0.5}, [1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion_and_a_media_token_never(options, weights):
    sampling = Sampling(1, **options)
    drafts = [Draft(sampling, [], [seed]) for seed in range(3000)]
    Sampler(sampling, torch.tensor([1, 99])).extend(
        drafts, torch.tensor([4.0, 50, 2, 1]).log().expand(3000, 4)
    )
    counts = Counter(draft.ids[0] for draft in drafts)
    assert set(counts) == set(np.flatnonzero(weights))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(
        np.divide(weights, sum(weights)), abs=0.03
    )
