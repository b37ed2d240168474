"""Trains with two ranks, passes over short batches, and averages the loss each epoch."""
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
for epoch in range(2):
    total = torch.zeros(())
    for size in ([4, 4, 4, 4], [4, 4, 1, 4])[rank]:
        if size < 2:
            continue
        loss = model(torch.randn(size, 5)).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        total += loss.detach()
    dist.all_reduce(total)
dist.destroy_process_group()
