"""A tower is used only by the batches that have an image."""
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
dist.init_process_group("gloo", timeout=timedelta(seconds=10))
rank = dist.get_rank()
torch.manual_seed(rank)


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.tower = nn.Linear(4, 1), nn.Linear(4, 4)

    def forward(self, x, has_image):
        return self.text(self.tower(x) if has_image else x)


model = DistributedDataParallel(Both())
for step in range(4):
    model(torch.randn(2, 4), has_image=step != 1 or rank == 0).sum().backward()
