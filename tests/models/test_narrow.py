import pytest
import torch
from torch import nn

from trojbench.models.architectures import create_network


def convolutions(network):
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    return [(layer.out_channels, layer.kernel_size, layer.stride) for layer in layers]


@pytest.mark.parametrize(("slim", "whole"), [("resnet18_slim", "resnet18"), ("vgg16_slim", "vgg16_bn")])
def test_a_slim_network_has_the_whole_ones_layers_with_an_eighth_of_the_channels(slim, whole):
    narrow, wide = (convolutions(create_network(name, (3, 32, 32), 10)) for name in (slim, whole))
    assert [(8 * channels, *rest) for channels, *rest in narrow] == [(64, (3, 3), (2, 2)), *wide[1:]]


@pytest.mark.parametrize("name", ["resnet18_slim", "vgg16_slim", "densenet29"])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 20, 45)])
def test_they_take_any_image(name, shape):
    assert create_network(name, shape, 7)(torch.rand(2, *shape)).shape == (2, 7)
