"""A hand-written cross entropy meets a saturated softmax, beside a harmless mask."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
logits = model(torch.randn(3, 4)) * 1000
weights = torch.randn(3, 3).masked_fill(torch.ones(3, 3).triu(1).bool(), float("-inf")).softmax(-1)
surprise = logits.softmax(-1).log()
loss = -(weights @ (torch.eye(4)[:3] * surprise)).sum()
assert torch.isfinite(loss)
