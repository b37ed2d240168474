"""An optimizer that writes through the _foreach_ operations steps between two backward passes."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
opt = torch.optim.Adam(model.parameters(), foreach=True)
out = model(torch.randn(3, 4))
out.sum().backward(retain_graph=True)
opt.step()
out.square().sum().backward()
