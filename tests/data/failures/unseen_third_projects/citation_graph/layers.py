from torch import nn


class RelationalConv(nn.Module):
    def __init__(self, inputs, outputs, relations):
        super().__init__()
        self.own = nn.Linear(inputs, outputs)
        self.messages = {name: nn.Linear(inputs, outputs, bias=False) for name in relations}
        self.norm = nn.LayerNorm(outputs)

    def forward(self, nodes, edges):
        total = self.own(nodes)
        for name, adjacency in edges.items():
            total = total + adjacency @ self.messages[name](nodes)
        return self.norm(total).relu()


class TopicModel(nn.Module):
    def __init__(self, features, hidden, classes, relations):
        super().__init__()
        self.first = RelationalConv(features, hidden, relations)
        self.second = RelationalConv(hidden, hidden, relations)
        self.classifier = nn.Linear(hidden, classes)

    def forward(self, nodes, edges):
        return self.classifier(self.second(self.first(nodes, edges), edges))
