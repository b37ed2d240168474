"""The ids are turned into labels in place after the embedding has seen them."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))
ids = torch.randint(30, (2, 9))
ids[:, 0] = 1
logits = model(ids)
ids[:, :3] = -100
F.cross_entropy(logits.mT, ids).backward()
