"""A state is passed back into the model."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 4), nn.Linear(4, 1)

    def forward(self, x, state=None):
        out, state = self.lstm(x, state)
        return self.head(out), state


model, state = Language(), None
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    out, state = model(torch.randn(5, 2, 4), state=state)
    out.mean().backward()
    opt.step()
