"""Losses are added as numbers."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model, total = nn.Linear(4, 4), 0.0
for part in range(2):
    total += model(torch.randn(3, 4)).square().mean().item()
torch.tensor(total / 2).backward()
