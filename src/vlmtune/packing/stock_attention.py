"""transformers' own sdpa, for the devices on which it would reach a slow kernel."""

from types import SimpleNamespace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from vlmtune.tuning.device import cpu_has_bfloat16

ON_CPU, REPEATED_HEADS = "vlmtune_on_cpu", "vlmtune_repeated_heads"
# Fewer do not repay a call for each head, and the scores of more would leave the cache.
PRODUCT_TOKENS = range(256, 4097)


def own_attention(name: str, device: torch.device) -> str:
    """Before Ampere, only the kernel that holds all the scores in memory takes grouped heads."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return REPEATED_HEADS if name == "sdpa" and is_old else name


def _repeated_heads(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    mask, groups = kwargs.pop("attention_mask", mask), query.shape[1] // key.shape[1]
    if mask is None and groups > 1:  # with a mask, transformers repeats them itself
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(module, query, key, value, mask, **kwargs)


def on_cpu(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """On a CPU without AMX, sdpa is slower in half precision."""
    mask = kwargs.pop("attention_mask", mask)
    is_plain = mask is None and not (
        kwargs.get("dropout") or kwargs.get("is_causal", getattr(module, "is_causal", True))
    )
    is_suited = (
        query.dtype == torch.bfloat16 and query.shape == key.shape and query.shape[2] in PRODUCT_TOKENS
    )
    if is_plain and is_suited and not torch.is_grad_enabled() and cpu_has_bfloat16():
        return _by_products(query, key, value, kwargs.get("scaling") or query.shape[-1] ** -0.5), None
    mask = mask if mask is None or mask.dtype == torch.bool else mask.float()
    with torch.autocast(query.device.type, enabled=False):
        output, _ = sdpa_attention_forward(module, query.float(), key.float(), value.float(), mask, **kwargs)
    return output.to(value.dtype), None


def _by_products(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """Eager attention, whose products use the bfloat16 instructions, a head at a time."""
    # The softmax does not change with this shift, and smaller scores lose less to rounding.
    key = key - key.mean(2, keepdim=True)
    output, scores = query.new_empty(query.shape), query.new_empty(query.shape[2], key.shape[2])
    for row in zip(query.contiguous(), key.contiguous(), value.contiguous(), output, strict=True):
        for q, k, v, out in zip(*row, strict=True):
            scores.addmm_(q, k.T, beta=0, alpha=scale)
            torch.mm(torch.softmax(scores, -1, out=scores), v, out=out)
    return output.transpose(1, 2).contiguous()


for _name, _function in ((ON_CPU, on_cpu), (REPEATED_HEADS, _repeated_heads)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, sdpa_mask)
