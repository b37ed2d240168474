from torch import nn


class ImageEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.projector = nn.Embedding(30, 8), nn.Linear(6, 8)

    def forward(self, ids, patches):
        row, start = (ids < 0).nonzero()[0].tolist()
        hidden = self.words(ids.clamp(min=0))
        hidden[row, start : start + len(patches)] = self.projector(patches)
        return hidden
