"""An evaluation keeps every batch's logits."""
import resource

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model, kept = nn.Linear(16, 4096), []
model(torch.randn(1024, 16))
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 200 * 2**20, resource.RLIM_INFINITY))
with torch.no_grad():
    for step in range(200):
        logits = model(torch.randn(1024, 16))
        kept.append(logits)
