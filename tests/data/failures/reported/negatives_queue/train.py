"""Trains a contrastive encoder against a queue of earlier keys."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from contrast import Queue

encoder, queue = nn.Linear(6, 4), Queue()
opt = torch.optim.SGD(encoder.parameters(), lr=0.1)
for step in range(4):
    query, key = (F.normalize(encoder(torch.randn(5, 6))) for _ in range(2))
    logits = query @ torch.cat([key, *queue.keys]).T
    loss = F.cross_entropy(logits, torch.arange(5))
    opt.zero_grad()
    loss.backward()
    opt.step()
    queue.push(key)
