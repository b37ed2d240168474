"""A staging buffer is refilled through out=, beside harmless writes through .data."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model, staging, losses = nn.Linear(4, 1), torch.empty(6, 4), []
for part in range(2):
    torch.cat([torch.randn(3, 4), torch.randn(3, 4)], out=staging)
    staging.data.clamp_(-1, 1)
    losses.append(model(staging).mean())
sum(losses).backward()
