"""A model splices one image in at each mark."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def splice(ids, image_features):
    marks = torch.where(ids == -200)[0]
    return [image_features[number] for number in range(len(marks))]


ids = torch.tensor([5, -200, 7, -200, 9])
splice(ids, nn.Linear(6, 8)(torch.randn(1, 4, 6)))
