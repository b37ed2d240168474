"""Ignored labels reach a gather."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
ids = torch.randint(30, (2, 9))
labels = ids.masked_fill(torch.arange(9) < 3, -100)
scores = nn.Embedding(30, 30)(ids).log_softmax(-1)
scores[:, :-1].gather(2, labels[:, 1:].clone().unsqueeze(2)).sum().backward()
