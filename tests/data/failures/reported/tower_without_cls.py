"""Trains a small vision-language model whose tower has no class token."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
IMAGE = 1


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.embed, self.head = nn.Conv2d(3, 8, 4, 4), nn.Embedding(30, 8), nn.Linear(8, 30)

    def forward(self, ids, pixels):
        features = self.patches(pixels).flatten(2).mT
        features = features[:, 1:]
        hidden = self.embed(ids).clone()
        hidden[ids == IMAGE] = features.reshape(-1, 8)
        return self.head(hidden)


model = Captioner()
ids = torch.cat([torch.full((2, 9), IMAGE), torch.randint(2, 30, (2, 5))], 1)
F.cross_entropy(model(ids[:, :-1], torch.randn(2, 3, 12, 12)).mT, ids[:, 1:]).backward()
