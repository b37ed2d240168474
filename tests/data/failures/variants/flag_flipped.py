"""A flag changes between a checkpointed block's two runs."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter, self.adapting = nn.Linear(4, 4), nn.Linear(4, 4), True

    def forward(self, x):
        h = self.base(x)
        if self.adapting:
            h = h + self.adapter(x).tanh()
        return h.sin()


block = Block()
with torch.autocast("cpu"):
    out = checkpoint(block, torch.randn(3, 4, requires_grad=True), use_reentrant=False)
block.adapting = False
out.sum().backward()
