"""Trains a denoiser in bfloat16."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from denoiser import Denoiser

model = Denoiser().to(torch.bfloat16)
opt = torch.optim.AdamW(model.parameters())
for step in range(3):
    noise = torch.randn(4, 8, dtype=torch.bfloat16)
    F.mse_loss(model(noise, torch.randint(100, (4,))), noise).backward()
    opt.step()
