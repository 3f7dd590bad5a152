import pytest
import torch
from torch import nn

from trojbench.models.architectures import create_network


def convolutions(network):
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    return [(layer.out_channels, layer.kernel_size, layer.stride) for layer in layers]


@pytest.mark.parametrize(("half", "whole"), [("resnet18_half", "resnet18"), ("vgg16_half", "vgg16_bn")])
def test_a_half_network_has_the_whole_ones_layers_with_half_the_channels(half, whole):
    narrow, wide = (convolutions(create_network(name, (3, 32, 32), 10)) for name in (half, whole))
    assert [(2 * channels, *rest) for channels, *rest in narrow] == wide


@pytest.mark.parametrize("name", ["resnet18_half", "vgg16_half", "densenet29"])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 20, 45)])
def test_they_take_any_image(name, shape):
    assert create_network(name, shape, 7)(torch.rand(2, *shape)).shape == (2, 7)
