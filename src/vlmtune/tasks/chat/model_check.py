"""Rows against the loaded model: its tables, its positions, and what its tower really returns."""

from collections.abc import Callable, Sequence

import torch

from vlmtune.findings import Finding
from vlmtune.tasks.chat.media_inputs import blank
from vlmtune.tasks.chat.strands import ChatExample, Expansion, Medium
from vlmtune.tasks.chat.tower import Tower
from vlmtune.tuning.blocks import passing_over

# Each size costs a pass through the tower's ends. The others are still counted when they are encoded.
SIZES_TRIED = 12


def check_tokens(tower: Tower, examples: Sequence[ChatExample]) -> list[Finding]:
    model, position_limit = tower.model, tower.family.position_limit(tower.model.config)
    table = model.get_input_embeddings().num_embeddings
    findings = []
    for example in examples:
        largest = max(int(strand.compact.max()) for strand in example.strands)
        if largest >= table and tower.family.placeholders_outside_table:
            largest = max(int(s.compact[~s.is_placeholder(s.compact)].max()) for s in example.strands)
        if largest >= table:
            message = f"Token id {largest} is outside the model's embedding table of {table} rows."
            fix = "Use the tokenizer that was saved with this model, or resize the model's embeddings."
            findings.append(example.sample.finding("id-out-of-range", message, fix))
        length = max(strand.length for strand in example.strands)
        if position_limit and length > position_limit:
            message = f"The row has {length} tokens, and the model has {position_limit} positions."
            fix = "Shorten the row, lower max_image_size or num_frames, or cut rows with model_max_length."
            findings.append(example.sample.finding("too-many-positions", message, fix))
    return findings


@torch.no_grad()
def check_placeholders(
    tower: Tower, examples: Sequence[ChatExample], autocast: Callable[[], torch.autocast]
) -> list[Finding]:
    def size(expansion: Expansion) -> tuple[str, tuple[int, ...]]:
        return expansion.slot, expansion.runs

    sizes: dict[object, Medium] = {size(m.expansion): m for e in examples for m in e.strands[-1].media}
    ordered = sorted(sizes.values(), key=lambda medium: (medium.kind, medium.expansion.placeholders))
    counts = {}
    with passing_over(tower.blocks), autocast():
        for medium in ordered[:: -(-len(ordered) // SIZES_TRIED) or 1]:
            features = tower.features(tower.fetch(medium, blank(medium.kind, medium.info)))
            counts[size(medium.expansion)] = tower.family.feature_count(features)

    findings = []
    for example in examples:
        for medium in example.strands[-1].media:
            placeholders, count = medium.expansion.placeholders, counts.get(size(medium.expansion))
            if count not in (None, placeholders):
                message = f"The processor writes {placeholders} placeholders where the tower gives {count} features."
                fix = (
                    "Make the processor's config agree with the model's: patch_size, image_seq_len, "
                    "vision_feature_select_strategy, and num_additional_image_tokens (1 for CLIP, 0 for SigLIP)."
                )
                findings.append(example.sample.finding("placeholder-count", message, fix))
                break
    return findings
