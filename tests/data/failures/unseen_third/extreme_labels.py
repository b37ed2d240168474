"""Trains a classifier whose large output layer is computed in checkpointed segments."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class SegmentedHead(nn.Module):
    def __init__(self, width, classes, segment):
        super().__init__()
        sizes = [min(segment, classes - start) for start in range(0, classes, segment)]
        self.segments = nn.ModuleList(nn.Linear(width, size) for size in sizes)

    def forward(self, hidden):
        def score(x):
            return 30 * torch.tanh(segment(x) / 30)

        pieces = []
        for segment in self.segments:
            pieces.append(checkpoint(score, hidden, use_reentrant=False))
        return torch.cat(pieces, dim=-1)


model = nn.Sequential(nn.Linear(20, 32), nn.GELU(), SegmentedHead(32, classes=300, segment=128))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
features, labels = torch.randn(48, 20), torch.randint(0, 300, (48,))
for x, y in zip(features.split(12), labels.split(12)):
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
