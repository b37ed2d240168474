"""Position codes, and the layers of the video-text encoder and the space-time decoder."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from vlmtune.architectures.tubedetr.config import TubeDetrConfig


def sine_code(positions: Tensor, width: int) -> Tensor:
    """[...] -> [..., width]: sine and cosine in turn, at falling frequencies."""
    periods = 10000 ** (torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def image_positions(real_cells: Tensor, width: int) -> Tensor:
    """[clips, rows, columns] -> [clips, cells, width]. Each axis spans one turn over its unpadded cells."""
    down, across = real_cells.cumsum(1, dtype=torch.float32), real_cells.cumsum(2, dtype=torch.float32)
    shares = (down / (down[:, -1:] + 1e-6), across / (across[:, :, -1:] + 1e-6))
    return torch.cat([sine_code(2 * math.pi * share, width // 2) for share in shares], dim=-1).flatten(1, 2)


class ZeroLinear(nn.Linear):
    """Starts at zero, so that its branch changes nothing until it has learned."""


class Head(nn.Module):
    def __init__(self, widths: list[int], dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            states = self.dropout(layer(states).relu())
        return self.dropout(self.layers[-1](states))


class TextResizer(nn.Module):
    def __init__(self, config: TubeDetrConfig) -> None:
        super().__init__()
        self.fc = nn.Linear(config.text_config.hidden_size, config.hidden_dim)
        self.layer_norm = nn.LayerNorm(config.hidden_dim, eps=1e-12)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, states: Tensor) -> Tensor:
        return self.dropout(self.layer_norm(self.fc(states)))


def _attention(config: TubeDetrConfig) -> nn.MultiheadAttention:
    return nn.MultiheadAttention(config.hidden_dim, config.nheads, config.dropout, batch_first=True)


class _PostNormLayer(nn.Module):
    def __init__(self, config: TubeDetrConfig) -> None:
        super().__init__()
        self.self_attn = _attention(config)
        self.norm1 = nn.LayerNorm(config.hidden_dim)
        self.linear1 = nn.Linear(config.hidden_dim, config.dim_feedforward)
        self.linear2 = nn.Linear(config.dim_feedforward, config.hidden_dim)
        self.dropout = nn.Dropout(config.dropout)

    def feed_forward(self, states: Tensor) -> Tensor:
        return self.dropout(self.linear2(self.dropout(self.linear1(states).relu())))


class EncoderLayer(_PostNormLayer):
    """Attention among the image and text tokens of one frame."""

    def __init__(self, config: TubeDetrConfig) -> None:
        super().__init__(config)
        self.norm2 = nn.LayerNorm(config.hidden_dim)

    def forward(self, tokens: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        placed = tokens + positions
        mixed, _ = self.self_attn(placed, placed, tokens, key_padding_mask=padding, need_weights=False)
        tokens = self.norm1(tokens + self.dropout(mixed))
        return self.norm2(tokens + self.feed_forward(tokens))


class DecoderLayer(_PostNormLayer):
    """One query a frame. Queries attend to each other over time, then each to its own frame's tokens."""

    def __init__(self, config: TubeDetrConfig) -> None:
        super().__init__(config)
        self.cross_attn_image = _attention(config)
        self.norm3 = nn.LayerNorm(config.hidden_dim)
        self.norm4 = nn.LayerNorm(config.hidden_dim)

    def forward(
        self,
        states: Tensor,
        queries: Tensor,
        frame_mask: Tensor,
        keys: Tensor,
        memory: Tensor,
        padding: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """`states` is [clips, time, width]; `keys`, `memory` and `padding` have a row for each real frame."""
        placed = states + queries
        mixed, time_attention = self.self_attn(placed, placed, states, key_padding_mask=~frame_mask)
        states = self.norm1(states + self.dropout(mixed))

        asked = (states + queries)[frame_mask][:, None]
        seen, _ = self.cross_attn_image(asked, keys, memory, key_padding_mask=padding, need_weights=False)
        states = self.norm3(states + self.dropout(spread_over_clips(seen[:, 0], frame_mask)))
        return self.norm4(states + self.feed_forward(states)), time_attention


def spread_over_clips(frames: Tensor, frame_mask: Tensor) -> Tensor:
    """[frames, ...] -> [clips, time, ...], with zeros where a clip has ended."""
    return frames.new_zeros(*frame_mask.shape, *frames.shape[1:]).index_put((frame_mask,), frames)
