"""Learned queries that sum up an image, or a clip of any length, in a fixed number of tokens."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from vlmtune.architectures.mplug_owl.config import MplugOwlAbstractorConfig
from vlmtune.architectures.vision import attend


class GatedMLP(nn.Module):
    def __init__(self, config: MplugOwlAbstractorConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        # The original takes 2816 as the final width, and any other number as that of an ungated MLP.
        if inner != 2816:
            inner = math.ceil(2 * inner // 3 / 256) * 256
        self.w1 = nn.Linear(width, inner)
        self.w2 = nn.Linear(inner, width)
        self.w3 = nn.Linear(width, inner)
        self.ffn_ln = nn.LayerNorm(inner, config.layer_norm_eps)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.w2(self.ffn_ln(functional.silu(self.w1(hidden_states)) * self.w3(hidden_states)))


class CrossAttention(GradientCheckpointingLayer):
    def __init__(self, config: MplugOwlAbstractorConfig) -> None:
        super().__init__()
        width, context_width = config.hidden_size, config.encoder_hidden_size
        self.heads, self.attention_dropout = config.num_attention_heads, config.attention_probs_dropout_prob
        self.norm1 = nn.LayerNorm(width)
        self.normk = nn.LayerNorm(width)
        self.attention = nn.ModuleDict(
            {
                "query": nn.Linear(width, width),
                "key": nn.Linear(context_width, width),
                "value": nn.Linear(context_width, width),
            }
        )
        self.output = nn.ModuleDict(
            {"out_proj": nn.Linear(width, width), "norm2": nn.LayerNorm(width), "mlp": GatedMLP(config)}
        )

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        queries = self.norm1(queries)
        context = torch.cat([queries, self.normk(context)], dim=1)
        attended = attend(
            self.attention["query"](queries),
            self.attention["key"](context),
            self.attention["value"](context),
            self.heads,
            self.attention_dropout if self.training else 0.0,
        )
        # The residual starts from the normalised queries, as in the original.
        hidden = queries + self.output["out_proj"](attended)
        return hidden + self.output["mlp"](self.output["norm2"](hidden))


class MplugOwlAbstractor(nn.Module):
    def __init__(self, config: MplugOwlAbstractorConfig, text_width: int) -> None:
        super().__init__()
        layers = nn.ModuleList(
            nn.ModuleDict({"crossattention": CrossAttention(config)}) for _ in range(config.num_hidden_layers)
        )
        self.encoder = nn.ModuleDict({"layers": layers})
        self.visual_fc = nn.Linear(config.hidden_size, text_width)
        self.temporal_visual_fc = nn.Linear(config.hidden_size, text_width)
        self.vit_eos = nn.Parameter(torch.zeros(1, 1, text_width))

    def forward(self, frames: Tensor, spatial_queries: Tensor, temporal_queries: Tensor) -> Tensor:
        is_video, count = frames.shape[1] > 1, spatial_queries.shape[1]
        queries = torch.cat([spatial_queries, temporal_queries], dim=1) if is_video else spatial_queries
        queries = queries.expand(len(frames), -1, -1)
        # A tower that trains is held in float32, which a frozen bf16 LayerNorm does not take on a CPU.
        context = frames.flatten(1, 2).to(self.vit_eos.dtype)
        for layer in self.encoder["layers"].children():
            queries = layer.get_submodule("crossattention")(queries, context)
        tokens = self.visual_fc(queries[:, :count])
        if is_video:
            tokens = tokens + self.temporal_visual_fc(queries[:, count:])
        return torch.cat([tokens, self.vit_eos.expand(len(frames), -1, -1)], dim=1)
