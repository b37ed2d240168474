"""Linear layers that keep no copy of their weight for backward, and use the CPU's faster library."""

from functools import cache, partial
from typing import Any

import torch

from vlmtune.tuning.device import cpu_has_bfloat16

# Smaller weights do not repay oneDNN's setting up.
FEWEST_WEIGHTS = 2**16
ROWS_COMPARED = 32


def use_lean_linears(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """`dtype` is that of the arithmetic. Layers that would gain nothing are left as they are."""
    is_rerouted = device.type == "cpu" and prefers_onednn(dtype)
    for path, layer in model.named_modules():
        if is_rerouted and (parts := _gelu_mlp(layer)):
            layer.forward = _FusedMlp(layer, *parts)
        if type(layer) is torch.nn.Linear and ".lora_" not in path:
            is_large = layer.in_features * layer.out_features >= FEWEST_WEIGHTS
            gains = is_rerouted and is_large and (dtype == torch.float32 or layer.bias is not None)
            if gains or layer.weight.dtype != dtype:
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


@cache
def prefers_onednn(dtype: torch.dtype) -> bool:
    """torch leaves float32 to MKL, which uses no AVX-512 on AMD's processors. With AVX2 alone, MKL is the faster."""
    capabilities = torch.cpu.get_capabilities()
    is_held_back = "AMD" in capabilities.get("cpu_name", "") and capabilities.get("avx512_f", False)
    is_faster = {torch.float32: is_held_back, torch.bfloat16: cpu_has_bfloat16()}.get(dtype, False)
    return is_faster and torch.backends.mkldnn.is_available()


def _gelu_mlp(module: torch.nn.Module) -> tuple[torch.nn.Linear, str, torch.nn.Linear] | None:
    """Two large linear layers and a GELU, with oneDNN's name for that GELU's formula."""
    children = list(module.children())
    linear = [child for child in children if type(child) is torch.nn.Linear]
    others = [type(child).__name__ for child in children if child not in linear]
    formula = (
        {"GELU": "none", "GELUActivation": "none", "GELUTanh": "tanh"}.get(others[0]) if others else None
    )
    if (
        len(linear) != 2
        or len(others) != 1
        or not formula
        or linear[0].in_features * linear[0].out_features < FEWEST_WEIGHTS
    ):
        return None
    return linear[0], formula, linear[1]


class _FusedMlp:
    """Where no gradient is needed, the GELU is taken inside the first product, if that gives the module's result."""

    def __init__(
        self, mlp: torch.nn.Module, first: torch.nn.Linear, formula: str, second: torch.nn.Linear
    ) -> None:
        self.own, self.first, self.formula, self.second = mlp.forward, first, formula, second
        self.is_equal: bool | None = None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if torch.is_grad_enabled() or named or len(arguments) != 1 or self.is_equal is False:
            return self.own(*arguments, **named)
        inputs, weight = arguments[0], self.first.weight
        if (
            inputs.dtype != weight.dtype
            or inputs.shape[-1] != weight.shape[1]
            or not _suits_onednn(inputs.flatten(0, -2), weight)
        ):
            return self.own(inputs)
        if self.is_equal is None:
            some = inputs[..., :ROWS_COMPARED, :]
            found, expected, rounding = self._fused(some), self.own(some), 16 * torch.finfo(weight.dtype).eps
            self.is_equal = found.shape == expected.shape and bool(
                (found - expected).norm() <= rounding * expected.norm()
            )
        return self._fused(inputs) if self.is_equal else self.own(inputs)

    def _fused(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.second(_onednn(inputs, self.first.weight, self.first.bias, "gelu", self.formula))


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    device = inputs.device.type
    if torch.is_autocast_enabled(device):
        inputs = inputs.to(torch.get_autocast_dtype(device))
    if inputs.ndim == 2:  # with no view of the result, so that LoRA can add to it in place
        return _Linear.apply(inputs, layer.weight, layer.bias)
    rows = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), layer.weight, layer.bias)
    return rows.view(*inputs.shape[:-1], layer.out_features)


class _Linear(torch.autograd.Function):
    """Autocast would keep each float32 weight's half-precision copy until backward. This makes it again."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weight), (to_rows, to_weight, to_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(upstream, weight.to(upstream.dtype).T) if to_rows else None,
            product(upstream.T, rows.T) if to_weight else None,
            upstream.sum(0) if to_bias else None,
        )


def product(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`linear` by the faster library, for use where autograd does not record."""
    multiply = _onednn if _suits_onednn(rows, weight) else torch.nn.functional.linear
    return multiply(rows, weight, bias)


def _suits_onednn(rows: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        rows.is_cpu
        and not torch.compiler.is_compiling()
        and len(rows) > 0
        and weight.numel() >= FEWEST_WEIGHTS
        and type(weight) in (torch.Tensor, torch.nn.Parameter)  # and not the memory estimate's fake ones
        and prefers_onednn(rows.dtype)
    )


def _onednn(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, then: str = "none", formula: str = ""
) -> torch.Tensor:
    # Private, but it is what torch.compile calls.
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, then, [], formula)
