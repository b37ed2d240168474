"""Each head calls backward through one trunk."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
trunk, heads = nn.Linear(4, 4), [nn.Linear(4, 1) for _ in range(3)]
features = trunk(torch.randn(3, 4))
for head in heads:
    head(features).mean().backward()
