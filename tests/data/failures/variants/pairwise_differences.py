"""One line asks for more than any machine has."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
points = torch.randn(1, 64).expand(2**22, 64)
differences = points[:, None] - points[None]
