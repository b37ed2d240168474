"""The top of a range falls into a bin of its own."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
bins = (torch.tensor([0.1, 0.5, 1.0]) * 4).long()
F.one_hot(bins, num_classes=4)
