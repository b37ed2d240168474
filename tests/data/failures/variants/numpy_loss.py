"""The loss goes through NumPy."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
out = model(torch.randn(3, 4))
array = out.detach().numpy()
print(out.mean().item())
torch.from_numpy(array**2).mean().backward()
