"""The papers' networks at a fraction of their cost, for zoos of hundreds of models.

Each starts with a convolution of stride 2, which quarters the cost of all that follows.
"""

from torch import nn

from trojbench.models.small import convolution, halve

VGG16_STAGES = ((8, 2), (16, 2), (32, 3), (64, 3), (64, 3))
"""Channels and convolutions."""


def resnet18_slim(num_classes: int, in_chans: int) -> nn.Module:
    """ResNet18 with an eighth of the channels: 0.18 million weights."""
    from timm.models.resnet import BasicBlock, downsample_conv

    blocks, inputs = [], 8
    for width in (8, 8, 16, 16, 32, 32, 64, 64):
        stride = width // inputs
        blocks.append(BasicBlock(inputs, width, stride, downsample_conv(inputs, width, 1, 2) if stride > 1 else None))
        blocks[-1].zero_init_last()
        inputs = width
    return nn.Sequential(convolution(in_chans, 8, stride=2), *blocks, *_head(inputs, num_classes))


def vgg16_slim(num_classes: int, in_chans: int) -> nn.Module:
    """VGG16 with BatchNorm, an eighth of the channels and one linear layer: 0.23 million weights."""
    layers: list[nn.Module] = []
    inputs = in_chans
    for width, depth in VGG16_STAGES:
        first = convolution(inputs, width, stride=1 if layers else 2)
        layers += [first, *(convolution(width, width) for _ in range(depth - 1)), halve()]
        inputs = width
    return nn.Sequential(*layers, *_head(inputs, num_classes))


def densenet29(num_classes: int, in_chans: int) -> nn.Module:
    """A DenseNet-BC of three blocks of four layers, with growth 8: 26,000 weights."""
    from timm.models.densenet import DenseNet

    network = DenseNet(8, (4, 4, 4), num_classes, in_chans, bn_size=2)
    network.features.conv0, network.features.pool0 = nn.Conv2d(in_chans, 16, 3, 2, 1, bias=False), nn.Identity()
    return network


def _head(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]
