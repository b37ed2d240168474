"""Trains an image tower against class prompts."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Prompts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(3, 6), nn.Linear(6, 4)

    def forward(self):
        return self.project(self.embed(torch.arange(3))).tanh()


prompts, tower = Prompts(), nn.Linear(7, 4)
opt = torch.optim.SGD(tower.parameters(), lr=0.1)
classes = prompts()
for step in range(3):
    loss = F.cross_entropy(tower(torch.randn(5, 7)) @ classes.T, torch.randint(3, (5,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
