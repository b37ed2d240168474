"""Validates a wide network within a limit on its address space."""
import resource

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 4096), nn.ReLU(), nn.Linear(4096, 1))
model(torch.randn(1024, 16)).sum().backward()
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 400 * 2**20, resource.RLIM_INFINITY))
total = 0
for step in range(200):
    loss = model(torch.randn(1024, 16)).square().mean()
    total += loss
print(total / 200)
