"""Pretrains a denoising autoencoder on single-cell counts."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
counts = np.random.default_rng(0).poisson(2.0, size=(96, 40))


def preprocess(matrix):
    depth = matrix.sum(axis=1, keepdims=True)
    return np.log1p(matrix / depth * np.median(depth))


class Denoiser(nn.Module):
    def __init__(self, genes, sigma=0.5):
        super().__init__()
        self.sigma = sigma
        self.encoder = nn.Sequential(nn.Linear(genes, 16), nn.ELU(), nn.Linear(16, 6))
        self.decoder = nn.Sequential(nn.Linear(6, 16), nn.ELU(), nn.Linear(16, genes))

    def forward(self, x):
        noisy = x + self.sigma * torch.randn_like(x)
        return self.decoder(self.encoder(noisy))


expression = torch.from_numpy(preprocess(counts))
loader = DataLoader(TensorDataset(expression), batch_size=32, shuffle=True)
model = Denoiser(genes=counts.shape[1])
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for epoch in range(3):
    for (cells,) in loader:
        loss = nn.functional.mse_loss(model(cells), cells)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
