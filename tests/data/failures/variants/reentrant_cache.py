"""A cache grows under reentrant checkpointing, and a mask no longer fits."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint

cache, project = [], nn.Linear(4, 4)


def attend(x):
    cache.append(project(x))
    keys = torch.cat(cache)
    return (x @ keys.T + torch.zeros(3, 3)).softmax(-1) @ keys


checkpoint(attend, torch.randn(3, 4, requires_grad=True), use_reentrant=True).sum().backward()
