"""Optimises a patch through a detector that pads its inputs."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def pad_batch(images):
    batch = torch.zeros(len(images), 3, 8, 8)
    for image, slot in zip(images, batch):
        slot[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch


patch, detector = torch.rand(3, 6, 6, requires_grad=True), nn.Conv2d(3, 1, 3)
detector(pad_batch([patch * 1, patch.flip(1)])).mean().backward()
