from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator


def build_detector(size, classes):
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
    backbone.out_channels = 32
    anchors = AnchorGenerator(sizes=((4,),), aspect_ratios=((1.0,),))
    return FCOS(backbone, num_classes=classes, min_size=size, max_size=size, anchor_generator=anchors)
