"""An LSTM is given doubles."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
series = torch.randn(5, 2, 4, dtype=torch.float64)
nn.LSTM(4, 4)(series)[0].sum().backward()
