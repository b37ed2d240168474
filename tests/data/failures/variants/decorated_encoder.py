"""The student runs under the same decorator as its teacher."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
teacher, student = nn.Linear(4, 4), nn.Linear(4, 4)
opt = torch.optim.SGD(student.parameters(), lr=0.1)


@torch.no_grad()
def encode(x):
    return student(x)


x = torch.randn(3, 4)
with torch.no_grad():
    target = teacher(x)
(target - encode(x)).square().mean().backward()
