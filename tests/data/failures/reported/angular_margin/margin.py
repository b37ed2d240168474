import torch.nn.functional as F


def margin_logits(features, centres, labels):
    cosine = F.normalize(features) @ centres.T
    angle = cosine.acos()
    return 8 * (angle + 0.3 * F.one_hot(labels, 3)).cos()
