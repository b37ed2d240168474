"""Trains a PointNet-style classifier and validates it after each epoch."""

import resource
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)


def reserve(megabytes):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


class PointNet(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.points = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 256), nn.ReLU())
        self.head = nn.Linear(256, classes)

    def forward(self, clouds):
        return self.head(self.points(clouds).amax(dim=1))


def batches(count):
    return [(torch.randn(8, 2048, 3), torch.randint(0, 4, (8,))) for _ in range(count)]


def train_epoch(model, optimizer, data):
    model.train()
    for clouds, labels in data:
        loss = nn.functional.cross_entropy(model(clouds), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def validate(model, data):
    model.eval()
    total = 0.0
    for clouds, labels in data:
        logits = model(clouds)
        total += nn.functional.cross_entropy(logits, labels)
    return float(total / len(data))


train_data, valid_data = batches(4), batches(70)
model = PointNet(classes=4)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
reserve(megabytes=700)
for epoch in range(2):
    print(f"epoch {epoch} train {train_epoch(model, optimizer, train_data):.3f}")
    print(f"epoch {epoch} valid {validate(model, valid_data):.3f}")
