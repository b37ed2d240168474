"""Continues training a byte-level language model from a saved file."""

import tempfile
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from torch import nn

torch.manual_seed(0)
device = torch.device("cpu")


class ByteModel(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.mix = nn.Conv1d(width, width, 4, padding=3)
        self.head = nn.Linear(width, 256)

    def forward(self, ids):
        hidden = self.mix(self.embed(ids).transpose(1, 2))[..., : ids.shape[1]]
        return self.head(hidden.relu().transpose(1, 2))


def restore(path):
    with init_empty_weights():
        model = ByteModel()
    weights = load_file(path)
    model.load_state_dict(weights)
    return model


with tempfile.TemporaryDirectory() as directory:
    path = Path(directory) / "model.safetensors"
    save_file(ByteModel().state_dict(), path)
    model = restore(path)

model.to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
text = torch.tensor(list(b"the tide comes in, the tide goes out. " * 16)).view(16, -1)
for rows in text.split(4):
    rows = rows.to(device)
    loss = nn.functional.cross_entropy(model(rows[:, :-1]).transpose(1, 2), rows[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
