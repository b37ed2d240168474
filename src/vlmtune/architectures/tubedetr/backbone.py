"""A ResNet of torchvision's blocks, with frozen batch norm, no classifier and stages of any width."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d

_BLOCKS = {"BasicBlock": BasicBlock, "Bottleneck": Bottleneck}


class ResNet(nn.Sequential):
    # True trades time for memory: each block runs again in the backward pass.
    recompute = False

    def forward(self, features: Tensor) -> Tensor:
        for part in self:
            if self.recompute and isinstance(part, nn.Sequential):
                for block in part:
                    features = checkpoint(block, features, use_reentrant=False)
            else:
                features = part(features)
        return features


def feature_channels(shape: dict[str, Any]) -> int:
    return shape["planes"][-1] * _BLOCKS[shape["block"]].expansion


def build_resnet(shape: dict[str, Any], dilate_last_stage: bool) -> ResNet:
    block = _BLOCKS[shape["block"]]
    channels = shape["stem_channels"]
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, channels, kernel_size=7, stride=2, padding=3, bias=False),
        bn1=FrozenBatchNorm2d(channels),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
    )
    for stage, (planes, depth) in enumerate(zip(shape["planes"], shape["layers"], strict=True), start=1):
        dilated = dilate_last_stage and stage == len(shape["layers"])
        stride = 1 if stage == 1 or dilated else 2
        width = planes * block.expansion
        shortcut = None
        if stride != 1 or channels != width:
            shortcut = nn.Sequential(
                nn.Conv2d(channels, width, 1, stride, bias=False), FrozenBatchNorm2d(width)
            )
        blocks = [block(channels, planes, stride, shortcut, norm_layer=FrozenBatchNorm2d)]
        blocks += [
            block(width, planes, dilation=2 if dilated else 1, norm_layer=FrozenBatchNorm2d)
            for _ in range(depth - 1)
        ]
        parts[f"layer{stage}"] = nn.Sequential(*blocks)
        channels = width
    return ResNet(parts)
