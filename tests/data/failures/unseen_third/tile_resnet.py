"""Trains a small wide residual network on aerial tiles."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
        self.norm = nn.BatchNorm2d(outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1, stride=2)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + self.skip(x))


class WideNet(nn.Module):
    def __init__(self, classes, width=24):
        super().__init__()
        self.width = width
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.stages = nn.Sequential(Stage(8, 16), Stage(16, width))
        self.fc = nn.Linear(width, classes)

    def forward(self, x):
        out = self.stages(self.stem(x))
        out = F.avg_pool2d(out, 8)
        out = out.view(-1, self.width)
        return self.fc(out)


tiles = TensorDataset(torch.rand(18, 3, 64, 64), torch.randint(0, 5, (18,)))
model = WideNet(classes=5)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for images, labels in DataLoader(tiles, batch_size=6, shuffle=True):
    scores = model(images)
    loss = criterion(scores, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
