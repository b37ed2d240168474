"""Cross-entropy in chunks, so that memory does not grow with tokens times vocabulary."""

from typing import Any

import torch
from torch.nn.functional import linear

LOGITS_A_CHUNK = {"cpu": 2**24, "mps": 2**25, "cuda": 2**26}


class _SummedCrossEntropy(torch.autograd.Function):
    """The gradients are worked out while each chunk's logits exist, so none is kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        dtype: torch.dtype,
        wanted: list[bool],
    ) -> torch.Tensor:
        to_hidden, to_weight, to_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), wanted, strict=True)
        )
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        rows = max(1, LOGITS_A_CHUNK[hidden.device.type] // len(weight))

        # A function of its own, so that one chunk's logits are freed before the next one's are made.
        def add_chunk(part: slice) -> None:
            chunk, targets = hidden[part], labels[part, None]
            log_probabilities = linear(chunk, weight, bias).log_softmax(-1, dtype=torch.float32)
            total.sub_(log_probabilities.gather(1, targets).sum())
            if not any(wanted):
                return
            to_logits = log_probabilities.exp_().scatter_add_(1, targets, total.new_full(targets.shape, -1))
            if to_bias is not None:
                to_bias.add_(to_logits.sum(0))
            to_logits = to_logits.to(dtype)
            if to_hidden is not None:
                to_hidden[part] = to_logits @ weight
            if to_weight is not None:
                to_weight.add_(to_logits.T @ chunk)

        for start in range(0, len(hidden), rows):
            add_chunk(slice(start, start + rows))
        ctx.save_for_backward(to_hidden, to_weight, to_bias)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if each is None else each * upstream for each in ctx.saved_tensors), None, None, None


def summed_cross_entropy(hidden: torch.Tensor, head: torch.nn.Linear, labels: torch.Tensor) -> torch.Tensor:
    """The loss of `head(hidden)` [tokens, vocabulary] against `labels`, summed over tokens."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    inputs = (hidden, head.weight, head.bias)
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in inputs]
    with torch.autocast(device, enabled=False):
        return _SummedCrossEntropy.apply(*inputs, labels, dtype, wanted)
