"""Trains and evaluates torch's own encoder, on targets with gaps, and recovers from an error."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
opt = torch.optim.AdamW(encoder.parameters(), foreach=True)
padding = torch.arange(5) >= torch.tensor([5, 3])[:, None]
for step in range(3):
    target = torch.randn(2, 5, 8).log()
    known = ~target.isnan()
    loss = F.mse_loss(encoder(torch.randn(2, 5, 8), src_key_padding_mask=padding)[known], target[known])
    opt.zero_grad()
    loss.backward()
    opt.step()
    try:
        loss.backward()
    except RuntimeError:
        print(loss.item(), torch.tensor([]).mean().item())
with torch.no_grad():
    print(encoder.eval()(torch.randn(2, 5, 8), src_key_padding_mask=padding).tolist())
