"""Binary targets are integers."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
labels = torch.randint(2, (3, 1))
F.binary_cross_entropy_with_logits(nn.Linear(4, 1)(torch.randn(3, 4)), labels).backward()
