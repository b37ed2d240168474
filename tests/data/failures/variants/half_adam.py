"""Adam's epsilon is zero in float16."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Embedding(10, 4).half()
opt = torch.optim.Adam(model.parameters())
for step in range(3):
    loss = model(torch.tensor([step])).float().square().mean()
    if loss.isnan():
        break
    opt.zero_grad()
    loss.backward()
    opt.step()
