"""Layers that mix tokens by convolution or recurrence, restated for a pack.

Projections and gates work on each token alone, so they run once over the pack. Only the mixing itself must follow
the tree, and it calls the function that the model's own module calls, with whatever kernel that has chosen.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch.nn.functional import softplus

Tensor = torch.Tensor


class Scan(Protocol):
    """Runs a function of whole rows over a pack. Tensors are [1, tokens, ...]."""

    def convolve(self, function: Callable[[Tensor], Tensor], inputs: Tensor, width: int) -> Tensor:
        """`function` is causal, sees `width` tokens, and takes and gives [1, channels, tokens]."""

    def recur(self, function: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
        """`function(state, *inputs)` gives outputs and the last state. Inputs of zero must leave the state."""


def _convolved(mixer: Any, conv: Any, inputs: Tensor, scan: Scan, activation: str | None = None) -> Tensor:
    function, weight = sys.modules[type(mixer).__module__].causal_conv1d_fn, conv.weight.squeeze(1)
    return scan.convolve(
        lambda x: function(x, weight, conv.bias, activation=activation), inputs, weight.shape[1]
    )


def _short_convolution(mixer: Any, hidden: Tensor, scan: Scan) -> Tensor:
    input_gate, output_gate, values = mixer.in_proj(hidden).chunk(3, -1)
    return mixer.out_proj(output_gate * _convolved(mixer, mixer.conv, input_gate * values, scan))


def _gated_delta_net(mixer: Any, hidden: Tensor, scan: Scan) -> Tensor:
    delta_rule = sys.modules[type(mixer).__module__].torch_chunk_gated_delta_rule

    def step(state: Tensor | None, mixed: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
        groups = mixer.num_v_heads // mixer.num_k_heads
        query, key = (
            x.unflatten(-1, (-1, mixer.head_k_dim)).repeat_interleave(groups, 2) for x in (query, key)
        )
        value = value.unflatten(-1, (-1, mixer.head_v_dim))
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        # On a CPU each branch would be padded to a whole chunk.
        chunks = {"chunk_size": min(64, mixed.shape[1])} if mixed.is_cpu else {}
        return delta_rule(query, key, value, g=g, beta=beta, **options, **chunks)

    mixed = _convolved(mixer, mixer.conv1d, mixer.in_proj_qkv(hidden), scan, mixer.activation)
    log_decay = -mixer.A_log.float().exp() * softplus(mixer.in_proj_a(hidden).float() + mixer.dt_bias)
    read = scan.recur(step, mixed, log_decay, mixer.in_proj_b(hidden).sigmoid())
    gated = mixer.norm(
        read.reshape(-1, mixer.head_v_dim), mixer.in_proj_z(hidden).reshape(-1, mixer.head_v_dim)
    )
    return mixer.out_proj(gated.reshape(*hidden.shape[:2], -1))


@dataclass(frozen=True)
class Mixer:
    # Its name in a config's `layer_types`.
    layer_type: str
    forward: Callable[[Any, Tensor, Scan], Tensor]
    # The modules that make it fast on CUDA, which transformers uses once they are installed.
    kernels: tuple[str, ...]


_DELTA_NET = Mixer("linear_attention", _gated_delta_net, ("fla", "causal_conv1d"))
MIXERS = {
    "Qwen3_5GatedDeltaNet": _DELTA_NET,
    "Qwen3_5MoeGatedDeltaNet": _DELTA_NET,
    "Lfm2ShortConv": Mixer("conv", _short_convolution, ("causal_conv1d",)),
}


def mixers_of(model: torch.nn.Module) -> dict[torch.nn.Module, Mixer]:
    return {each: MIXERS[type(each).__name__] for each in model.modules() if type(each).__name__ in MIXERS}


def missing_kernels(model: torch.nn.Module) -> list[str]:
    names = {name for mixer in mixers_of(model).values() for name in mixer.kernels}
    return sorted(
        {"fla": "flash-linear-attention"}.get(name, "causal-conv1d") for name in names if not find_spec(name)
    )
