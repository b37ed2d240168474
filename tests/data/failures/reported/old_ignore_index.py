"""Trains a masked language model."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mask_tokens(ids):
    labels = ids.clone()
    chosen = torch.rand(ids.shape) < 0.3
    labels[~chosen] = -1
    return ids.masked_fill(chosen, 1), labels


model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))
opt = torch.optim.Adam(model.parameters())
for step in range(3):
    inputs, labels = mask_tokens(torch.randint(2, 30, (4, 9)))
    loss = F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
    loss.backward()
    opt.step()
