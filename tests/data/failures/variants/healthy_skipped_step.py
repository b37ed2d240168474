"""Skips a step whose loss is NaN, and scales its loss by hand."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model, scale = nn.Linear(4, 1).half(), 2.0**18
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(12):
    x = torch.randn(8, 4).half() / (step != 7)
    loss = model(x).square().mean()
    opt.zero_grad()
    (loss * scale).backward()
    if all(p.grad.isfinite().all() for p in model.parameters()):
        for p in model.parameters():
            p.grad /= scale
        opt.step()
    else:
        scale /= 4
    print(loss.item(), scale)
