"""Trains on shards of a data set with two ranks."""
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
model = DistributedDataParallel(nn.Linear(5, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
batches = torch.randn(7, 4, 5)[rank::2]
for batch in batches:
    loss = model(batch).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
dist.destroy_process_group()
