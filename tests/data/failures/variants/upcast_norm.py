"""A norm computes in float32 and does not cast back."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Norm(nn.Module):
    def forward(self, x):
        x = x.float()
        return x * x.square().mean(-1, keepdim=True).rsqrt()


model = nn.Sequential(nn.Linear(4, 4), Norm(), nn.Linear(4, 1)).bfloat16()
model(torch.randn(3, 4).bfloat16()).sum().backward()
