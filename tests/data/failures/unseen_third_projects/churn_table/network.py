import torch
from torch import nn


class ChurnNet(nn.Module):
    def __init__(self, plans, measures, hidden, dropout):
        super().__init__()
        self.plan = nn.Embedding(plans, 3)
        self.usage = nn.BatchNorm1d(measures)
        layers, width = [], measures + 3
        for size in hidden:
            layers += [nn.Linear(width, size), nn.ReLU(), nn.Dropout(dropout)]
            width = size
        self.mlp = nn.Sequential(*layers, nn.Linear(width, 2))

    def forward(self, plan, usage):
        return self.mlp(torch.cat([self.plan(plan), self.usage(usage)], dim=1))
