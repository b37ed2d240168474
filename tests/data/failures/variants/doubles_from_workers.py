"""A data set of NumPy rows is read by a worker process."""
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, number):
        return torch.from_numpy(np.ones(4) * number)


model = nn.Linear(4, 1)
for batch in torch.utils.data.DataLoader(Rows(), batch_size=2, num_workers=1):
    model(batch / 8).sum().backward()
