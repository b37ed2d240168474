"""A misspelt name freezes the head too."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"body": nn.Linear(4, 4), "classifier": nn.Linear(4, 2)})
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for name, parameter in model.named_parameters():
    parameter.requires_grad = name.startswith("head")
model.to(torch.float64)
model["classifier"](model["body"](torch.randn(3, 4).double())).sum().backward()
