"""Trains an autoencoder on a folder of product photos."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

torch.manual_seed(0)


def write_samples(folder):
    rng = np.random.default_rng(0)
    shapes = [(40, 52, 3), (36, 36, 3), (48, 40, 3), (44, 44, 3), (40, 40, 3), (38, 50), (52, 40, 3)]
    for number in range(12):
        pixels = rng.integers(0, 256, shapes[number % len(shapes)], dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:03d}.png")


class Photos(Dataset):
    def __init__(self, folder, transform):
        self.paths = sorted(folder.glob("*.png"))
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        return self.transform(image), self.paths[index].stem


def fit(folder):
    transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    loader = DataLoader(Photos(folder, transform), batch_size=4)
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, 3, 4, 2, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for images, names in loader:
        loss = nn.functional.mse_loss(model(images), images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(names[0], f"loss {loss.item():.4f}")


with tempfile.TemporaryDirectory() as directory:
    write_samples(Path(directory))
    fit(Path(directory))
