"""torch.where hides a NaN from the loss, but not from the gradient."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    x = model(torch.randn(3, 4))
    root = x**0.5
    opt.zero_grad()
    torch.where(x > 0, root, -x).sum().backward()
    opt.step()
