"""The ranks gather tensors of different sizes."""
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
scores = torch.ones(3 + rank)
parts = [torch.empty_like(scores) for _ in range(2)]
dist.all_gather(parts, scores)
dist.barrier()
