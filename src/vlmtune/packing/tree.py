"""Rows laid end to end with no padding, and with each common prefix stored once.

Rows are sorted, so that one shares its longest prefix with the row before it. The tokens then lie in the
depth-first order of a tree, where a token is an ancestor of exactly those up to its `reach`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Sharing a few tokens of boilerplate would cost attention its contiguous keys and save nothing.
MIN_SHARED_TEXT = 24


@dataclass(frozen=True)
class Branch:
    """Row number `row`: its first `shared` tokens lie earlier in the pack, and `path` says where all lie."""

    row: int
    shared: int
    path: np.ndarray

    @property
    def own(self) -> np.ndarray:
        return self.path[self.shared :]


@dataclass(frozen=True)
class Tree:
    branches: list[Branch]
    reach: np.ndarray

    def __len__(self) -> int:
        return len(self.reach)

    def gather(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Per-token values of each row (on the last axis), in the order of the pack."""
        return np.concatenate([rows[branch.row][..., branch.shared :] for branch in self.branches], axis=-1)


def sorted_rows(keys: Sequence[np.ndarray]) -> list[int]:
    return sorted(range(len(keys)), key=lambda row: keys[row].tobytes())


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Keys are token ids, or negative where a token stands for something more, such as a picture."""
    limit = min(len(first), len(second))
    different = np.flatnonzero(first[:limit] != second[:limit])
    length = int(different[0]) if len(different) else limit
    return length if length >= MIN_SHARED_TEXT or (first[:length] < 0).any() else 0


def grow_tree(keys: Sequence[np.ndarray], share: bool) -> Tree:
    branches: list[Branch] = []
    reach = np.zeros(sum(map(len, keys)), dtype=np.int64)
    size = 0
    for row in sorted_rows(keys):
        shared = shared_length(keys[branches[-1].row], keys[row]) if share and branches else 0
        own = np.arange(size, size + len(keys[row]) - shared)
        path = np.concatenate([branches[-1].path[:shared], own]) if shared else own
        size += len(own)
        reach[path] = size
        branches.append(Branch(row, shared, path))
    return Tree(branches, reach[:size])


def cut_into_passes(keys: Sequence[np.ndarray], budget: int, share: bool) -> list[list[int]]:
    """Row numbers for each pass. Rows that share a prefix stay together while they fit the budget."""
    families: list[tuple[int, list[int]]] = []
    for row in sorted_rows(keys):
        size, rows = families[-1] if families else (0, [])
        shared = shared_length(keys[rows[-1]], keys[row]) if share and rows else 0
        if shared and size + len(keys[row]) - shared <= max(budget, len(keys[row])):
            families[-1] = (size + len(keys[row]) - shared, [*rows, row])
        else:
            families.append((len(keys[row]), [row]))

    sizes: list[int] = []
    passes: list[list[int]] = []
    for size, rows in sorted(families, key=lambda family: -family[0]):
        place = next((index for index, used in enumerate(sizes) if used + size <= budget), len(sizes))
        if place == len(sizes):
            sizes.append(0)
            passes.append([])
        sizes[place] += size
        passes[place] += rows
    return passes
