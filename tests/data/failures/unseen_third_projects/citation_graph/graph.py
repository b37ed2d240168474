import settings
import torch


def load_graph():
    topics = torch.randint(0, settings.CLASSES, (settings.NODES,))
    features = torch.randn(settings.NODES, settings.FEATURES)
    features[torch.arange(settings.NODES), topics] += 1.0
    chance = torch.where(topics[:, None] == topics[None], 0.2, 0.03)
    edges = {}
    for relation in settings.RELATIONS:
        links = torch.bernoulli(chance)
        edges[relation] = links / links.sum(dim=1, keepdim=True).clamp(min=1)
    return features, edges, topics
