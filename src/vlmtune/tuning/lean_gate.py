"""Gated feed-forward parts that work out their activation and its product again in backward, and keep neither."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vlmtune.tuning.blocks import patch_forward
from vlmtune.tuning.lean_lora import lora_a_of

PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")


def use_lean_gates(model: torch.nn.Module) -> None:
    for mlp in model.modules():
        if {name for name, _ in mlp.named_children()} == set(PARTS) and _is_ordinary(mlp):
            mlp.forward = partial(_forward, mlp)


def _is_ordinary(mlp: Any) -> bool:
    """Found by trying it with stand-ins for its layers, on values large enough to show a clamp."""
    if list(mlp.act_fn.parameters()):
        return False
    inputs = torch.linspace(-1000, 1000, 4001)[None, None]
    with patch_forward(
        {mlp.gate_proj: torch.neg, mlp.up_proj: partial(torch.add, 2), mlp.down_proj: torch.clone}
    ):
        try:
            found = mlp(inputs)
        except (TypeError, ValueError, RuntimeError):  # it takes more, or another shape
            return False
    return isinstance(found, torch.Tensor) and torch.equal(found, mlp.act_fn(-inputs) * (inputs + 2))


def _forward(mlp: Any, *arguments: Any, **named: Any) -> torch.Tensor:
    if named or len(arguments) > 1 or torch.compiler.is_compiling():
        return type(mlp).forward(mlp, *arguments, **named)
    gate, up = mlp.gate_proj(*arguments), mlp.up_proj(*arguments)
    return mlp.down_proj(*_Gate.apply(gate, up, mlp.act_fn, lora_a_of(mlp.down_proj)))


class _Gate(torch.autograd.Function):
    """The gated values and, given `lora_a`, their product with it, for which LoRA would otherwise keep them."""

    @staticmethod
    def forward(
        ctx: Any,
        gate: torch.Tensor,
        up: torch.Tensor,
        activation: Callable[[torch.Tensor], torch.Tensor],
        lora_a: torch.Tensor | None,
    ) -> tuple[torch.Tensor, ...]:
        gated = activation(gate) * up
        lora_a = None if lora_a is None else lora_a.to(gated.dtype)
        ctx.save_for_backward(gate, up, lora_a)
        ctx.activation = activation
        return (gated,) if lora_a is None else (gated, (lora_a @ gated.flatten(0, -2).T).to(gated.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, *to_down: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gate, up, lora_a), to_lora_a = ctx.saved_tensors, None
        with torch.enable_grad():
            activated = ctx.activation(gate := gate.detach().requires_grad_())
        if to_down:
            to_lora_a = to_down[0] @ (activated * up).flatten(0, -2).to(lora_a.dtype)
            upstream = upstream.flatten(0, -2).addmm(to_down[0].T, lora_a).view(upstream.shape)
        return *torch.autograd.grad(activated, gate, upstream * up), upstream * activated, None, to_lora_a
