"""Trains with two ranks and saves after each epoch."""
import io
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


def save(model):
    if rank == 0:
        torch.save(model.state_dict(), io.BytesIO())
        dist.barrier()


model = DistributedDataParallel(nn.Linear(5, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(3):
    for step in range(2):
        model(torch.randn(4, 5)).square().mean().backward()
        opt.step()
    save(model)
dist.destroy_process_group()
