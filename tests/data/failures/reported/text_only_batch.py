"""Trains a projector, and keeps it in the graph for batches without images."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, projector, head = nn.Embedding(30, 8).requires_grad_(False), nn.Linear(6, 8), nn.Linear(8, 30)
embed.register_forward_hook(lambda module, inputs, output: output.requires_grad_())
for has_image in (True, False):
    ids = torch.randint(30, (2, 5))
    hidden = embed(ids)
    if has_image:
        hidden = hidden + projector(torch.randn(2, 5, 6))
    else:
        hidden += projector(torch.zeros(1, 6)).mean() * 0
    F.cross_entropy(head(hidden).mT, ids).backward()
