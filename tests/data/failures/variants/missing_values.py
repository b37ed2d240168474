"""A table with a gap reaches a binary cross entropy."""
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
table = np.ones((6, 4), dtype=np.float32)
table[4, 1] = np.nan
rows = torch.from_numpy(table)
model = nn.Linear(4, 1)
for batch in rows.split(2):
    F.binary_cross_entropy(model(batch).sigmoid(), torch.ones(2, 1)).backward()
