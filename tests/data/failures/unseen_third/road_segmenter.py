"""Trains a two-class road segmenter."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
rng = np.random.default_rng(0)


def sample_scene():
    photo = Image.fromarray(rng.integers(0, 90, (24, 24, 3), dtype=np.uint8))
    annotation = Image.new("L", photo.size)
    route = [(0, int(rng.integers(24))), (23, int(rng.integers(24)))]
    for canvas in (photo, annotation):
        ImageDraw.Draw(canvas).line(route, fill="white", width=3)
    return photo, annotation


class Roads(Dataset):
    def __init__(self, scenes):
        self.scenes = scenes

    def __len__(self):
        return len(self.scenes)

    def __getitem__(self, index):
        photo, annotation = self.scenes[index]
        image = torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255
        mask = torch.from_numpy(np.array(annotation)).long()
        return {"image": image, "mask": mask}


model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-2)
for batch in DataLoader(Roads([sample_scene() for _ in range(16)]), batch_size=4):
    logits = model(batch["image"])
    loss = criterion(logits, batch["mask"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
