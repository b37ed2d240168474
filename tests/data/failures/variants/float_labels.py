"""Class labels are floats."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
labels = torch.Tensor([0, 2, 1])
F.cross_entropy(nn.Linear(4, 3)(torch.randn(3, 4)), labels).backward()
