import torch
from torch import nn


def sinusoids(steps):
    rates = torch.exp(-torch.arange(4, dtype=torch.float32))
    angles = steps[:, None] * rates
    return torch.cat([angles.cos(), angles.sin()], -1)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.body = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, steps):
        return self.body(x + self.time(sinusoids(steps)))
