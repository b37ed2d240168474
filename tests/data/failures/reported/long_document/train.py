"""Tags documents with a model that has learned positions."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from tagger import Tagger

model = Tagger()
opt = torch.optim.Adam(model.parameters())
for length in (10, 16, 21):
    ids = torch.randint(50, (2, length))
    F.cross_entropy(model(ids).mT, ids % 3).backward()
    opt.step()
