"""Cross-entropy in chunks, so that memory does not grow with tokens times vocabulary."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

from vlmtune.tuning.lean_linear import product

LOGITS_A_CHUNK = {"cpu": 2**22, "mps": 2**25, "cuda": 2**26}


class _CrossEntropy(torch.autograd.Function):
    """Each token's loss. Gradients are worked out while a chunk's logits exist, so none is computed twice.

    Those of the head are summed over tokens at once, and so are right only if all tokens weigh the same.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        cap: float | None,
        dtype: torch.dtype,
        wanted: list[bool],
    ) -> torch.Tensor:
        to_hidden, to_weight, to_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), wanted, strict=True)
        )
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        rows = max(1, LOGITS_A_CHUNK[hidden.device.type] // len(weight))

        # A function of its own, so that one chunk's logits are freed before the next one's are made.
        def add_chunk(part: slice) -> None:
            chunk, targets = hidden[part], labels[part, None]
            logits = _capped(product(chunk, weight, bias), cap)
            log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
            slope = logits.div_(cap).square_().neg_().add_(1) if cap else None
            del logits
            losses[part] = -log_probabilities.gather(1, targets)[:, 0]
            if not any(wanted):
                return
            to_logits = log_probabilities.exp_().scatter_add_(1, targets, losses.new_full(targets.shape, -1))
            if slope is not None:
                to_logits.mul_(slope)
            if to_bias is not None:
                to_bias.add_(to_logits.sum(0))
            to_logits = to_logits.to(dtype)
            if to_hidden is not None:
                to_hidden[part] = product(to_logits, weight.T)
            if to_weight is not None:
                to_weight.add_(to_logits.T @ chunk)

        for start in range(0, len(hidden), rows):
            add_chunk(slice(start, start + rows))
        ctx.save_for_backward(to_hidden, to_weight, to_bias)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        factors = (upstream[:, None], upstream[:1], upstream[:1])
        gradients = zip(ctx.saved_tensors, factors, strict=True)
        return (
            *(None if each is None else each * factor for each, factor in gradients),
            None,
            None,
            None,
            None,
        )


def cross_entropy_terms(
    hidden: torch.Tensor, head: torch.nn.Linear, labels: torch.Tensor, cap: float | None = None
) -> torch.Tensor:
    """Each token's loss of `head(hidden)` against `labels`. The head's gradient is right only for their sum."""
    return _fused(hidden, head.weight, head.bias, labels, cap)


def token_cross_entropy(
    hidden: torch.Tensor,
    head: torch.nn.Linear,
    labels: torch.Tensor,
    cap: float | None = None,
    temperature: float = 1.0,
) -> torch.Tensor:
    """The same for any weights of the tokens, with the logits divided by `temperature`."""
    hidden, bias = hidden / temperature, None if head.bias is None else head.bias / temperature
    cap = cap and cap / temperature
    if not (torch.is_grad_enabled() and any(weight.requires_grad for weight in head.parameters())):
        return _fused(hidden, head.weight, bias, labels, cap)

    # A trained head's gradient depends on weights of the tokens that are not known yet, so it is recomputed.
    def losses(chunk: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(_capped(linear(chunk, weight, bias), cap).float(), targets, reduction="none")

    rows = max(1, LOGITS_A_CHUNK[hidden.device.type] // len(head.weight))
    chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
    return torch.cat(
        [checkpoint(losses, chunk, head.weight, own, use_reentrant=False) for chunk, own in chunks]
    )


def _capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    return (logits.float() / cap).tanh_() * cap if cap else logits


def _fused(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    cap: float | None,
) -> torch.Tensor:
    device, inputs = hidden.device.type, (hidden, weight, bias)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in inputs]
    with torch.autocast(device, enabled=False):
        return _CrossEntropy.apply(*inputs, labels, cap, dtype, wanted)
