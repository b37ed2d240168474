"""The operations that look values up by index, and the test of their indices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from .values import INTEGERS, value_range

_TABLES = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "embedding_bag"}
_LOSSES = {"nll_loss_forward", "nll_loss2d_forward", "nll_loss", "nll_loss_nd", "cross_entropy_loss"}
_ALONG_A_DIMENSION = {
    f"{name}{suffix}"
    for name in (
        *("gather", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
        *("scatter", "scatter_add", "scatter_reduce"),
    )
    for suffix in ("", "_")
}
_SUBSCRIPTS = {"index", "index_put", "index_put_", "_index_put_impl_"}
LOOKUPS = _TABLES | _LOSSES | _ALONG_A_DIMENSION | _SUBSCRIPTS | {"take", "one_hot"}


class Lookup(NamedTuple):
    table: torch.Tensor | None
    indices: torch.Tensor
    size: int
    unit: str
    from_the_end: bool = False  # whether negative indices are allowed
    ignored: int | None = None


class BadIndex(NamedTuple):
    lookup: Lookup
    value: int

    def __str__(self) -> str:
        return f"index {self.value} is out of bounds for {self.lookup.size} {self.lookup.unit}"


def lookups(name: str, args: tuple) -> Iterator[Lookup]:
    if name in _TABLES:
        yield Lookup(args[0], args[1], len(args[0]), "embedding rows")
    elif name in _LOSSES:
        classes = args[0].shape[1 if args[0].dim() > 1 else 0]
        yield Lookup(args[0], args[1], classes, "classes", ignored=args[4] if len(args) > 4 else -100)
    elif name in _ALONG_A_DIMENSION and args[0].dim():
        size = args[0].shape[args[1]]
        yield Lookup(args[0], args[2], size, f"entries along dimension {args[1]}", "index_fill" in name)
    elif name in _SUBSCRIPTS:
        dim = 0
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask and dim < args[0].dim():
                yield Lookup(args[0], indices, args[0].shape[dim], f"entries along dimension {dim}", True)
            dim += indices.dim() if is_mask else 1
    elif name == "take":
        yield Lookup(args[0], args[1], args[0].numel(), "entries", True)
    elif name == "one_hot":
        classes = args[1] if len(args) > 1 and args[1] > 0 else int(args[0].max()) + 1
        yield Lookup(None, args[0], classes, "classes")


def find_bad_index(name: str, args: tuple) -> BadIndex | None:
    for lookup in lookups(name, args):
        indices = lookup.indices
        if indices.dtype not in INTEGERS:
            continue
        if lookup.ignored is not None:
            indices = indices[indices != lookup.ignored]
        if indices.numel():
            low, high = value_range(indices)
            if high >= lookup.size:
                return BadIndex(lookup, high)
            if low < (-lookup.size if lookup.from_the_end else 0):
                return BadIndex(lookup, low)
    return None
