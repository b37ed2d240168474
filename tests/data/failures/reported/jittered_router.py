"""Trains a checkpointed mixture of experts whose router is jittered."""
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint

np.random.seed(0)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 2), nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x):
        jitter = torch.from_numpy(np.random.randn(len(x), 2)).float()
        choice = (self.router(x) + jitter).argmax(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = torch.where(choice == number)[0]
            out = out.index_add(0, rows, expert(x[rows]))
        return out


stem, block = nn.Linear(8, 8), Experts()
for step in range(3):
    checkpoint(block, stem(torch.randn(32, 8)), use_reentrant=False).square().mean().backward()
