"""The critic's loss runs through the generator."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
gen, critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1)
opt = torch.optim.SGD(critic.parameters(), lr=0.1)
for step in range(3):
    fake = gen(torch.randn(3, 4))
    critic(fake).mean().backward()
    opt.step()
    (-critic(fake)).mean().backward()
