"""MPT's position codes and its mask."""

import math

import torch
from torch import Tensor
from transformers.masking_utils import find_packed_sequence_indices

from vlmtune.architectures.causal_lm import rotary_angles
from vlmtune.architectures.mpt.config import MPTConfig

Rotation = tuple[Tensor, Tensor]


def alibi_slopes(heads: int, bias_max: float, device: torch.device) -> Tensor:
    rounded_up = 2 ** math.ceil(math.log2(heads))
    slopes = 2 ** (-torch.arange(1, rounded_up + 1, device=device).float() * bias_max / rounded_up)
    return slopes if rounded_up == heads else torch.cat([slopes[1::2], slopes[::2]])[:heads]


def rotations(config: MPTConfig, positions: Tensor) -> tuple[Rotation, Rotation]:
    """Cosines and sines [rows, 1, tokens, head size] for the queries, and for the keys."""
    options, size = config.attention, config.d_model // config.n_heads
    variant = options[f"rope_{options['rope_impl']}_config"]
    base = options["rope_theta"]
    if variant["type"] == "linear":
        positions = positions / variant["factor"]
    elif variant["type"] == "dynamic":
        excess = ((positions.amax(-1) + 1) / config.max_seq_len).clamp(min=1)
        base = base * (variant["factor"] * (excess - 1) + 1) ** (size / (size - 2))
    angles = rotary_angles(positions, base, size)[:, None]
    cos, sin = angles.cos(), angles.sin()
    if variant["type"] != "xpos":
        return (cos, sin), (cos, sin)
    # Queries grow by what keys shrink, so a score decays with distance. Centring keeps both in range.
    rates = (torch.arange(0, size, 2, device=positions.device).repeat(2) + 0.4 * size) / (1.4 * size)
    decay = rates ** ((positions[:, None, :, None] - config.max_seq_len // 2) / variant["xpos_scale_base"])
    return (cos * decay, sin * decay), (cos / decay, sin / decay)


def attention_bias(
    hidden: Tensor,
    past: int,
    positions: Tensor,
    slopes: Tensor | None,
    attention_mask: Tensor | None,
    prefix_mask: Tensor | None,
    span_ids: Tensor | None,
    sequence_id: Tensor | None,
) -> Tensor:
    """What to add to the scores, [rows, heads or 1, queries, keys]. Masks cover the cached tokens too."""
    keys = torch.arange(past + hidden.shape[1], device=hidden.device)
    offsets = keys[past:, None] - keys
    visible = (offsets >= 0)[None]
    if prefix_mask is not None:
        visible = visible | prefix_mask[:, None].bool()
    if span_ids is not None:
        visible = visible | (_same(span_ids, past) & (span_ids[:, None] > 0))
    if sequence_id is not None:
        visible = visible & _same(sequence_id, past)
    if attention_mask is not None:
        visible = visible & attention_mask[:, None].bool()
    elif not past and (packed := find_packed_sequence_indices(positions)) is not None:
        visible = visible & _same(packed, past)
    # The distance is symmetric because a prefix also looks ahead.
    bias = hidden.new_zeros(()) if slopes is None else -slopes[:, None, None] * offsets.abs()
    return torch.where(visible[:, None], bias.to(hidden.dtype), torch.finfo(hidden.dtype).min)


def _same(ids: Tensor, past: int) -> Tensor:
    return ids[:, past:, None] == ids[:, None]
