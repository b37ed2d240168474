"""A module keeps its last output as memory."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 4)
        self.memory = torch.zeros(3, 4)

    def forward(self, x):
        h = self.mix(torch.cat([x, self.memory], 1)).tanh()
        self.memory = h
        return h.sum()


model = Remembering()
for step in range(3):
    model(torch.randn(3, 4)).backward()
