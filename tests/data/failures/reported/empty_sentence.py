"""Trains attention pooling over padded sentences, and only prints its loss."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, score, head = nn.Embedding(20, 8), nn.Linear(8, 1), nn.Linear(8, 2)
opt = torch.optim.Adam(nn.ModuleList([embed, score, head]).parameters())
for lengths in ([3, 5], [6, 2], [4, 0], [5, 5]):
    padding = torch.arange(6) >= torch.tensor(lengths)[:, None]
    h = embed(torch.randint(20, (2, 6)))
    scores = score(h)[..., 0].masked_fill(padding, float("-inf"))
    weights = scores.softmax(-1)
    loss = F.cross_entropy(head((weights[..., None] * h).sum(1)), torch.tensor([0, 1]))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(loss.item())
