"""Fine-tunes image and title encoders with a contrastive loss."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Matcher(nn.Module):
    def __init__(self, vocab=80, width=16):
        super().__init__()
        self.visual = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.GELU(), nn.Flatten(), nn.Linear(128, width))
        self.words = nn.EmbeddingBag(vocab, width)
        self.text_projection = nn.Linear(width, width)
        self.logit_scale = nn.Parameter(torch.tensor(2.0))

    def encode_image(self, pixels):
        return F.normalize(self.visual(pixels), dim=-1)

    def encode_text(self, tokens):
        features = self.text_projection(self.words(tokens))
        features /= features.norm(dim=-1, keepdim=True)
        return features

    def forward(self, pixels, tokens):
        return self.logit_scale.exp() * self.encode_image(pixels) @ self.encode_text(tokens).T


model = Matcher()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
photos, titles = torch.rand(24, 3, 16, 16), torch.randint(0, 80, (24, 7))
for pixels, tokens in zip(photos.split(8), titles.split(8)):
    logits = model(pixels, tokens)
    pairs = torch.arange(len(logits))
    loss = F.cross_entropy(logits, pairs)
    loss += F.cross_entropy(logits.T, pairs)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
