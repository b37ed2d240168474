import argparse

import torch
from detector import build_detector
from engine import train_one_epoch
from shelves import build_loader

parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()

torch.manual_seed(0)
loader = build_loader(12, options.size, options.batch_size)
model = build_detector(options.size, classes=2)
optimizer = torch.optim.SGD(model.parameters(), lr=5e-3, momentum=0.9)
for epoch in range(options.epochs):
    print(f"epoch {epoch} loss {train_one_epoch(model, optimizer, loader):.3f}")
