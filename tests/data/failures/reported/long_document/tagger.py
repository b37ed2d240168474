import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.tags = nn.Embedding(50, 8), nn.Embedding(16, 8), nn.Linear(8, 3)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1])
        positions = positions.unsqueeze(0).expand_as(ids).contiguous()
        return self.tags(self.words(ids) + self.places(positions))
