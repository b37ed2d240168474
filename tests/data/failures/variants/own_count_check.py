"""A model counts its placeholders itself, after the frames have been thinned."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def merge(ids, features):
    slots = ids == 1
    if slots.sum() != len(features):
        raise ValueError(f"{int(slots.sum())} slots, but {len(features)} patches")


video = torch.randn(6, 3, 4, 4)
video = video[::2]
merge(torch.tensor([1] * 24 + [5, 6]), nn.Conv2d(3, 8, 2, 2)(video).permute(0, 2, 3, 1).reshape(-1, 8))
