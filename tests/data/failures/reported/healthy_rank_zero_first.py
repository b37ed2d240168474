"""Lets rank 0 prepare first, then trains on uneven shards under join."""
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
if rank != 0:
    dist.barrier()
batches = torch.randn(3 + rank, 4, 5)
if rank == 0:
    dist.barrier()
model = DistributedDataParallel(nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4)))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
with model.join():
    for batch in batches:
        model(batch).abs().mean().backward()
        opt.step()
alone = dist.new_group([0])
if rank == 0:
    dist.all_reduce(torch.ones(3), group=alone)
    dist.send(torch.ones(2), 1)
else:
    dist.recv(torch.ones(2), 0)
sizes = [None, None]
dist.all_gather_object(sizes, "x" * len(batches))
print(sizes, model.module[0].weight.sum().item())
dist.destroy_process_group()
