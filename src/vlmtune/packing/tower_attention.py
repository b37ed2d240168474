"""Attention for towers that lay their pictures, or windows of them, end to end.

Without flash-attn, transformers makes one call for each such segment, and reads the boundaries back in each block.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vlmtune.families.spec import Family
from vlmtune.packing import varlen
from vlmtune.packing.stock_attention import ON_CPU, on_cpu
from vlmtune.tuning.device import moved

# Such a tower hands over all its segments at once if the name of its attention has "flash" in it.
SEGMENTED, SEGMENTED_ON_CPU = "vlmtune_flash_segments", "vlmtune_flash_segments_on_cpu"
# Without the kernel, segments up to this length are padded into one call. Longer ones repay a call each.
LONGEST_PADDED = 256

# What is worked out from a tower's boundaries in its first block, for the other blocks.
_plans = WeakIdKeyDictionary()


def tower_attention(family: Family, device: torch.device, dtype: torch.dtype) -> str | None:
    """The name of an attention function that serves this tower faster than sdpa, if there is one."""
    is_slow = (
        device.type == "cpu" and dtype != torch.float32 and not torch.cpu.get_capabilities().get("amx_bf16")
    )
    if family.segmented_tower:
        return SEGMENTED_ON_CPU if is_slow else SEGMENTED
    return ON_CPU if is_slow and family.media_axis is not None else None


def segmented_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    *,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    dropout: float = 0.0,
    scaling: float | None = None,
    attend_alone: Callable[..., tuple[torch.Tensor, None]] = sdpa_attention_forward,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Inputs are [1, heads, tokens, width]; the result is [1, tokens, heads, width]."""
    bounds, longest, inputs = cu_seq_lens_q, int(max_length_q), (query, key, value)
    if not dropout and varlen.has_kernel(query, value):
        q, k, v = (each[0].transpose(0, 1) for each in inputs)
        return varlen.attend(q, k, v, varlen.Segments(bounds, bounds, longest), False, scaling)[None], None
    if bounds not in _plans:
        _plans[bounds] = _plan(bounds.tolist(), query.device)
    lengths, padding = _plans[bounds]
    if padding is None:
        pieces = zip(*(each.split(lengths, 2) for each in inputs), strict=True)
        options = {"dropout": dropout, "scaling": scaling, "is_causal": False}
        return torch.cat([attend_alone(module, *each, None, **options)[0] for each in pieces], 1), None
    slots, visible, filled = padding
    q, k, v = (each[0].transpose(0, 1)[slots].transpose(1, 2) for each in inputs)
    padded = scaled_dot_product_attention(q, k, v, visible, dropout, scale=scaling)
    return padded.transpose(1, 2).flatten(0, 1).index_select(0, filled)[None], None


def _plan(bounds: list[int], device: torch.device) -> tuple[list[int], list[torch.Tensor] | None]:
    """The segments' lengths and, if they are padded: each slot's token, the mask, and each token's slot."""
    lengths = [stop - start for start, stop in pairwise(bounds)]
    if max(lengths) > LONGEST_PADDED:
        return lengths, None
    slots = torch.tensor(bounds[:-1])[:, None] + torch.arange(max(lengths))
    is_real = slots < torch.tensor(bounds[1:])[:, None]
    padding = (slots * is_real, is_real[:, None, None], is_real.flatten().nonzero()[:, 0])
    return lengths, [moved(each, device) for each in padding]


AttentionInterface.register(SEGMENTED, segmented_attention)
AttentionInterface.register(SEGMENTED_ON_CPU, partial(segmented_attention, attend_alone=on_cpu))
