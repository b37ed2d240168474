from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(8, 8, 1) for _ in range(3))
        self.region, self.head = nn.Conv1d(8, 8, 1), nn.Conv1d(8, 4, 1)

    def forward(self, scene):
        query, boxes = scene, []
        for number, layer in enumerate(self.layers):
            if number:
                query += self.region(scene)
            query = layer(query)
            query *= 0.9
            boxes.append(self.head(query))
        return boxes
