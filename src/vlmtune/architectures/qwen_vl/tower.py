"""Qwen-VL's ViT, and the attention pool that turns any picture into a fixed number of tokens."""

import math
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from vlmtune.architectures.vision import attend, attend_fused

_norm = partial(nn.LayerNorm, eps=1e-6)


def _resize_table(table: Tensor, length: int) -> Tensor:
    """Stretch a square, row-major table of positions to `length` entries."""
    old, new = math.isqrt(len(table)), math.isqrt(length)
    grid = table.float().view(1, old, old, -1).permute(0, 3, 1, 2)
    return functional.interpolate(grid, size=(new, new), mode="bicubic")[0].flatten(1).T.to(table.dtype)


def sinusoid_table(length: int, width: int) -> Tensor:
    """Sine and cosine of the column, then of the row."""
    cells, side = torch.arange(length), math.isqrt(length)
    frequencies = 10000 ** (-torch.arange(width // 4) / (width // 4))
    column, row = (torch.outer(index.float(), frequencies) for index in (cells % side, cells // side))
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)


class TowerAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj = nn.Linear(width, 3 * width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.out_proj(attend_fused(self.in_proj(hidden_states), self.heads))


class TowerBlock(GradientCheckpointingLayer):
    def __init__(self, width: int, heads: int, inner: int) -> None:
        super().__init__()
        self.ln_1 = _norm(width)
        self.attn = TowerAttention(width, heads)
        self.ln_2 = _norm(width)
        self.mlp = nn.Sequential(
            OrderedDict(c_fc=nn.Linear(width, inner), gelu=nn.GELU(), c_proj=nn.Linear(inner, width))
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        hidden_states = hidden_states + self.attn(self.ln_1(hidden_states))
        return hidden_states + self.mlp(self.ln_2(hidden_states))


class PoolAttention(nn.Module):
    """torch's MultiheadAttention, except that `out_proj` is really called, so an adapter on it counts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // 128)
        self.in_proj_weight = nn.Parameter(torch.zeros(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, *inputs: Tensor) -> Tensor:
        weights, biases = self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3)
        query, key, value = map(functional.linear, inputs, weights, biases)
        return self.out_proj(attend(query, key, value, self.heads))


class AttentionPool(nn.Module):
    def __init__(self, queries: int, patch_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(queries, width))
        self.pos_embed = nn.Buffer(sinusoid_table(queries, width).to(self.query.dtype))
        self.kv_proj = nn.Linear(patch_width, width, bias=False) if patch_width != width else nn.Identity()
        self.ln_q = _norm(width)
        self.ln_kv = _norm(width)
        self.attn = PoolAttention(width)

    def forward(self, patches: Tensor) -> Tensor:
        values = self.ln_kv(self.kv_proj(patches))
        table = self.pos_embed.to(values.dtype)
        queries = (self.ln_q(self.query) + table).expand(len(values), -1, -1)
        return self.attn(queries, values + _resize_table(table, values.shape[1]), values)


class QWenTower(nn.Module):
    def __init__(self, visual: dict[str, Any], queries: int) -> None:
        super().__init__()
        width, patch, output = visual["width"], visual["patch_size"], visual["output_dim"]
        self.conv1 = nn.Conv2d(3, width, patch, stride=patch, bias=False)
        self.positional_embedding = nn.Parameter(torch.zeros(256, width))
        self.ln_pre = _norm(width)
        inner = int(width * visual["mlp_ratio"])
        blocks = nn.ModuleList(TowerBlock(width, visual["heads"], inner) for _ in range(visual["layers"]))
        self.transformer = nn.ModuleDict({"resblocks": blocks})
        self.attn_pool = AttentionPool(queries, width, output)
        self.ln_post = _norm(output)
        self.proj = nn.Parameter(torch.zeros(output, output))

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """The patches after the last block, and the image's tokens."""
        patches = self.conv1(pixel_values.to(self.proj.dtype)).flatten(2).transpose(1, 2)
        patches = self.ln_pre(patches + _resize_table(self.positional_embedding, patches.shape[1]))
        for block in self.transformer["resblocks"].children():
            patches = block(patches)
        return patches, self.ln_post(self.attn_pool(patches)) @ self.proj
