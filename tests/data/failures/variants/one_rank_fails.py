"""One rank meets a bad label, and the other loses its peer."""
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
model = DistributedDataParallel(nn.Linear(4, 3))
for step in range(3):
    labels = torch.tensor([0, 1 + rank * step])
    nn.functional.cross_entropy(model(torch.randn(2, 4)), labels).backward()
