"""Labels that start at 1 are read by a worker process."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, number):
        x = torch.randn(4)
        return x, torch.tensor(number % 4 + 1)


model = nn.Linear(4, 4)
for x, labels in torch.utils.data.DataLoader(Rows(), batch_size=2, num_workers=1):
    F.cross_entropy(model(x), labels.clone()).backward()
