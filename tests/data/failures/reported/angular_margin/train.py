"""Trains an embedding with an angular margin, and stops itself when the loss goes wrong."""
import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from margin import margin_logits

encoder, centres = nn.Linear(6, 4), nn.Parameter(torch.randn(3, 4))
opt = torch.optim.SGD([*encoder.parameters(), centres], lr=0.1)
for step in range(5):
    labels = torch.randint(3, (16,))
    loss = F.cross_entropy(margin_logits(encoder(torch.randn(16, 6)), centres, labels), labels)
    if not math.isfinite(loss.item()):
        print("stopping training")
        sys.exit(1)
    opt.zero_grad()
    loss.backward()
    opt.step()
