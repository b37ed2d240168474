"""Gated feed-forward parts that work out their activation again in backward, and so need not keep it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vlmtune.tuning.blocks import patch_forward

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
    return mlp.down_proj(_Gate.apply(mlp.gate_proj(*arguments), mlp.up_proj(*arguments), mlp.act_fn))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return activation(gate) * up

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        with torch.enable_grad():
            activated = ctx.activation(gate := gate.detach().requires_grad_())
        return *torch.autograd.grad(activated, gate, upstream * up), upstream * activated, None
