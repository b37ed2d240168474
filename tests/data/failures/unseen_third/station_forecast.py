"""Forecasts the next hour's readings at a weather station."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


def read_station(hours=120):
    clock = torch.arange(hours) * torch.pi / 12
    temperature = 24 + 6 * clock.sin() + torch.randn(hours)
    pressure = 1018 + torch.randn(hours).cumsum(0) * 0.2
    humidity = 55 - 12 * clock.sin() + torch.randn(hours)
    rain = (humidity - 85).clamp(min=0) * 0.4
    return torch.stack([temperature, pressure, humidity, rain], dim=1)


class Windows(Dataset):
    def __init__(self, series, length=12):
        self.series = series
        self.length = length
        self.mean = series.mean(dim=0)
        self.std = series.std(dim=0)

    def __len__(self):
        return len(self.series) - self.length

    def __getitem__(self, start):
        window = self.series[start : start + self.length + 1]
        window = (window - self.mean) / self.std
        return window[:-1], window[-1]


class Forecaster(nn.Module):
    def __init__(self, fields):
        super().__init__()
        self.rnn = nn.GRU(fields, 16, batch_first=True)
        self.out = nn.Linear(16, fields)

    def forward(self, history):
        states, _ = self.rnn(history)
        return self.out(states[:, -1])


loader = DataLoader(Windows(read_station()), batch_size=18, shuffle=True)
model = Forecaster(fields=4)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for epoch in range(3):
    total = 0.0
    for history, target in loader:
        loss = nn.functional.mse_loss(model(history), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.4f}")
