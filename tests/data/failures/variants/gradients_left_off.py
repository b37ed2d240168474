"""An evaluation switches gradients off for good."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
for epoch in range(2):
    model(torch.randn(3, 4)).sum().backward()
    torch.set_grad_enabled(False)
    with torch.no_grad():
        print(model(torch.randn(3, 4)).sum())
