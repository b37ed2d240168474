"""The sum of all losses so far is differentiated."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model, total = nn.Linear(4, 1), 0
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    loss = model(torch.randn(3, 4)).square().mean()
    total += loss
    total.backward()
    opt.step()
