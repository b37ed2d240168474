"""A recurrence writes each state into one tensor, and reads the last one through a view."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
cell, states = nn.Linear(4, 4), torch.zeros(50, 3, 4)
states[0] = torch.randn(3, 4)
for time in range(1, 50):
    states[time] = cell(states[time - 1]).tanh()
states.sum().backward()
