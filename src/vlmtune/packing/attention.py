"""Attention over a pack, registered with transformers under a name of its own."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from vlmtune.packing import varlen
from vlmtune.packing.mask import PackMask
from vlmtune.packing.stock_attention import own_attention
from vlmtune.tuning.device import moved

PACKED = "vlmtune_packed"
# What some models ask of their attention function, and this one does not do.
UNSERVED = ("softcap", "s_aux", "sinks", "position_bias", "indices", "block_indices")
# Fewer values do not repay the casts.
FEWEST_NARROWED = 2**14


@torch.compiler.disable
def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    pack_mask: PackMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Inputs are [1, heads, tokens, width]; the result is [1, tokens, heads, width]."""
    asked = {name: kwargs.get(name) for name in UNSERVED} | {"attention_mask": attention_mask}
    if unserved := [name for name, given in asked.items() if given is not None]:
        raise NotImplementedError(f"packed attention takes no {unserved[0]}")
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(module)
    dtype = value.dtype
    query, key, value = (
        each.to(torch.float32 if pack_mask.in_float32 else dtype) for each in (query, key, value)
    )
    plain = alibi_slopes is None and not dropout and not pack_mask.has_spans_beyond(window)
    if plain and varlen.has_kernel(query, value):
        return _by_kernel(query, key, value, pack_mask, scaling, window), None

    sizes = [part.stop - part.start for part in pack_mask.ranges]
    pieces = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
    masks = _masks(pack_mask, window, alibi_slopes, query)
    outputs = []
    for (q, k, v), part, mask in zip(pieces, pack_mask.ranges, masks, strict=True):
        if len(part.earlier):
            earlier = pack_mask.earlier(part, query.device)
            k = torch.cat([key.index_select(2, earlier), k], 2)
            v = torch.cat([value.index_select(2, earlier), v], 2)
        outputs.append((output := _attend(q, k, v, mask, dropout, scaling)).transpose(1, 2))
        if output.dtype != dtype and output.numel() >= FEWEST_NARROWED:
            _save_narrowed(output, dtype)
    return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).to(dtype), None


def _configured_window(module: Any) -> int | None:
    config = getattr(module, "config", None)
    return None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    groups = q.shape[1] // k.shape[1]
    if groups > 1 and q.device.type != "cpu":
        # With a mask, grouped heads would send CUDA to its slowest kernel.
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    with torch.autocast(q.device.type, enabled=False):
        return scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


def _save_narrowed(output: torch.Tensor, dtype: torch.dtype) -> None:
    """sdpa ran in float32, but what it keeps for backward needs no more bits than its inputs had."""
    with suppress(AttributeError, RuntimeError):  # it keeps nothing, or a checkpoint has taken that
        for name in ("query", "key", "value", "output"):
            saved = getattr(output.grad_fn, f"_raw_saved_{name}")
            saved.register_hooks(lambda tensor: tensor.to(dtype), torch.Tensor.float)


def _masks(
    pack: PackMask, window: int | None, slopes: torch.Tensor | None, like: torch.Tensor
) -> list[torch.Tensor | None]:
    """For each range of queries an additive mask, or None where it is the causal triangle."""
    name = ("masks", window, like.dtype)
    if name not in pack.made:
        masks: list[torch.Tensor | None] = []
        for part in pack.ranges:
            if slopes is None and pack.is_causal(part, window):
                masks.append(None)
                continue
            visible = pack.visible(part, window, like.device)
            bias = torch.zeros((1, 1, 1), device=like.device)
            if slopes is not None:
                bias = -slopes.float()[:, None, None] * pack.distance(part, like.device).abs()
            masks.append(torch.where(visible, bias, -torch.inf).to(like.dtype)[None])
        pack.made[name] = masks
    return pack.made[name]


def varlen_indices(pack: PackMask, spans: np.ndarray | None = None) -> list[np.ndarray]:
    """Each branch, or else each span, as a sequence whose queries are its last tokens.

    Gives the indices of the queries and of the keys, and the boundaries of the sequences among each.
    """
    sequences = [(branch.own, branch.path) for branch in pack.tree.branches if len(branch.own)]
    if spans is not None:
        sequences = [
            (inside, path[path <= inside[-1]])
            for own, path in sequences
            for inside in (own[spans[own] == number] for number in np.unique(spans[own]) if number)
        ]
    sides = list(zip(*sequences, strict=True))
    return [*map(np.concatenate, sides), *(np.cumsum([0, *map(len, each)], dtype=np.int32) for each in sides)]


def _by_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pack: PackMask,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    """One causal call, and one more for the tokens that see the whole of their span."""
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))

    def call(spans: np.ndarray | None) -> tuple[torch.Tensor, torch.Tensor]:
        if (name := ("varlen", spans is None)) not in pack.made:
            pack.made[name] = [
                moved(torch.from_numpy(each), q.device) for each in varlen_indices(pack, spans)
            ]
        queries, keys, query_bounds, key_bounds = pack.made[name]
        segments = varlen.Segments(query_bounds, key_bounds, int(pack.positions.max()) + 1)
        in_place = spans is None and len(keys) == len(k)
        own_k, own_v = (k, v) if in_place else (k.index_select(0, keys), v.index_select(0, keys))
        own_q = q if spans is None else q.index_select(0, queries)
        return queries, varlen.attend(own_q, own_k, own_v, segments, spans is None, scale, window)

    _, output = call(None)
    if (spans := pack.spans_within(window)) is not None:
        output = output.index_copy(0, *call(spans))
    return output[None]


AttentionInterface.register(PACKED, packed_attention)


class AttentionSwitch:
    """Moves a language model between its own attention and the packed one, and likewise its tower."""

    def __init__(self, model: Any, tower: str | None = None) -> None:
        """`tower` names the attention that the tower may be given in place of sdpa."""
        self.model = model
        vision = getattr(model.config, "vision_config", None)
        self.tower = tower if tower and _implementation(vision) == "sdpa" else None
        self.section = "text_config" if "text_config" in model.config.sub_configs else ""
        self.current = _implementation(model.config.get_text_config())
        self.names = (own_attention(self.current, model.device), PACKED)

    def use_packed(self, packed: bool) -> None:
        wanted = self.names[packed]
        if wanted != self.current:
            self.use_in_tower(False)
            self.model.set_attn_implementation({self.section: wanted})
            self.current = wanted
        if _implementation(self.model.config.get_text_config()) != wanted:
            raise RuntimeError("the model does not take attention functions")

    def use_in_tower(self, wanted: bool) -> None:
        if self.tower:  # the public setter would look for a kernel of this name on the hub
            self.model.config.vision_config._attn_implementation = self.tower if wanted else "sdpa"


def _implementation(config: Any) -> str:
    return config._attn_implementation  # transformers has a public setter but no getter
