"""Trains the projector of a model whose code came from the hub."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from transformers_modules.image_embedding import ImageEmbedding

model = ImageEmbedding()
model.words.requires_grad_(False)
model.words.register_forward_hook(lambda module, inputs, output: output.requires_grad_())
model(torch.tensor([[5, -1, -1, 7]]), torch.randn(2, 6)).sum().backward()
