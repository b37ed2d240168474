"""A ViT that runs frame by frame, with a convolution over time in front of every layer."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import QuickGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from vlmtune.architectures.mplug_owl.config import MplugOwlVisionConfig
from vlmtune.architectures.vision import attend_fused


class PointwiseConv(nn.Conv3d):
    """The original's 1 x 1 x 1 convolution, on channels-last input, where it is a linear layer."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight.flatten(1), self.bias)


class TimeConv(nn.Conv3d):
    """A depthwise 3 x 1 x 1 convolution over [clips, frames, patches, channels].

    It is a sum of three shifted slices, because some devices have no bf16 depthwise conv3d kernel.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, (3, 1, 1), padding=(1, 0, 0), groups=channels)

    def forward(self, input: Tensor) -> Tensor:
        padded = functional.pad(input, (0, 0, 0, 0, 1, 1))
        before, now, after = self.weight.flatten(1).T
        return padded[:, :-2] * before + input * now + padded[:, 2:] * after + self.bias


class TemporalBranch(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln = nn.LayerNorm(width)
        self.down_proj = PointwiseConv(width, width // 2)
        self.conv = TimeConv(width // 2)
        self.activation = QuickGELUActivation()
        self.up_proj = PointwiseConv(width // 2, width)

    def forward(self, hidden_states: Tensor) -> Tensor:
        patches = self.up_proj(self.activation(self.conv(self.down_proj(self.ln(hidden_states[:, :, 1:])))))
        # The class token passes through, so the residual doubles it. The weights were trained that way.
        return torch.cat([hidden_states[:, :, :1], patches], dim=2)


class FrameAttention(nn.Module):
    def __init__(self, config: MplugOwlVisionConfig) -> None:
        super().__init__()
        self.heads, self.attention_dropout = config.num_attention_heads, config.attention_dropout
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        fused = self.query_key_value(hidden_states.flatten(0, 1))
        attended = attend_fused(fused, self.heads, self.attention_dropout if self.training else 0.0)
        return self.dense(attended).view_as(hidden_states)


class TowerLayer(GradientCheckpointingLayer):
    def __init__(self, config: MplugOwlVisionConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.temporal = TemporalBranch(width)
        self.input_layernorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.self_attn = FrameAttention(config)
        self.post_attention_layernorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(width, inner), activation=QuickGELUActivation(), fc2=nn.Linear(inner, width)
            )
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        if hidden_states.shape[1] > 1:
            hidden_states = hidden_states + self.temporal(hidden_states)
        hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states))
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class FrameEmbeddings(nn.Module):
    def __init__(self, config: MplugOwlVisionConfig) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embedding = nn.Parameter(torch.zeros(1, (config.image_size // patch) ** 2 + 1, width))
        self.patch_embed = nn.Conv2d(3, width, patch, stride=patch, bias=False)
        self.pre_layernorm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, frames: Tensor) -> Tensor:
        patches = self.patch_embed(frames.to(self.cls_token.dtype)).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(len(patches), -1, -1), patches], dim=1)
        return self.pre_layernorm(tokens + self.position_embedding)


class MplugOwlTower(nn.Module):
    def __init__(self, config: MplugOwlVisionConfig) -> None:
        super().__init__()
        self.embeddings = FrameEmbeddings(config)
        layers = nn.ModuleList(TowerLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, clips: Tensor) -> Tensor:
        """[clips, frames, 3, height, width] to [clips, frames, tokens, width]. An image is one frame."""
        hidden = self.embeddings(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
        for layer in self.encoder["layers"].children():
            hidden = layer(hidden)
        return self.post_layernorm(hidden)
