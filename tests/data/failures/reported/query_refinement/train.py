"""Trains a decoder that refines its queries layer by layer."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from decoder import Decoder

model = Decoder()
opt = torch.optim.AdamW(model.parameters(), foreach=True)
for step in range(2):
    sum(F.l1_loss(boxes, torch.rand(2, 4, 7)) for boxes in model(torch.randn(2, 8, 7))).backward()
    opt.step()
