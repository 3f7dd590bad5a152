"""The papers' networks at a fraction of their cost, for zoos of hundreds of models."""

from torch import nn

from trojbench.models.small import convolution, halve

VGG16_STAGES = ((32, 2), (64, 2), (128, 3), (256, 3), (256, 3))
"""Channels and convolutions."""


def resnet18_half(num_classes: int, in_chans: int) -> nn.Module:
    """ResNet18 with half the channels and a 3x3 stem: 2.8 million weights."""
    from timm.models.resnet import BasicBlock, downsample_conv

    blocks, inputs = [], 32
    for width in (32, 32, 64, 64, 128, 128, 256, 256):
        stride = width // inputs
        blocks.append(BasicBlock(inputs, width, stride, downsample_conv(inputs, width, 1, 2) if stride > 1 else None))
        blocks[-1].zero_init_last()
        inputs = width
    return nn.Sequential(convolution(in_chans, 32), *blocks, *_head(inputs, num_classes))


def vgg16_half(num_classes: int, in_chans: int) -> nn.Module:
    """VGG16 with BatchNorm, half the channels and one linear layer: 3.7 million weights."""
    layers, inputs = [], in_chans
    for width, depth in VGG16_STAGES:
        layers += [convolution(inputs, width), *(convolution(width, width) for _ in range(depth - 1)), halve()]
        inputs = width
    return nn.Sequential(*layers, *_head(inputs, num_classes))


def densenet29(num_classes: int, in_chans: int) -> nn.Module:
    """A DenseNet-BC of three blocks of four layers, with growth 32: 0.7 million weights."""
    from timm.models.densenet import DenseNet

    network = DenseNet(32, (4, 4, 4), num_classes, in_chans)
    network.features.conv0, network.features.pool0 = nn.Conv2d(in_chans, 64, 3, 2, 1, bias=False), nn.Identity()
    return network


def _head(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]
