"""A faster route, on the CPU, through layers with very few channels."""

import math
from collections.abc import Sequence
from itertools import pairwise, takewhile

import torch
from torch import Tensor, nn
from torch.nn import functional

from trojbench.models.architectures import Classifier

VECTOR_LANES = 16
IMAGES_ABREAST = 4


class _Abreast(nn.Module):
    """Runs thin layers on several images at once, as groups of channels, so that they fill the vector registers."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, images: Tensor) -> Tensor:
        groups = math.gcd(len(images), IMAGES_ABREAST)
        maps = images.reshape(len(images) // groups, -1, *images.shape[2:]).to(memory_format=torch.channels_last)
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d):
                weight = torch.cat([layer.weight] * groups)
                bias = None if layer.bias is None else torch.cat([layer.bias] * groups)
                maps = functional.conv2d(maps, weight, bias, layer.stride, layer.padding, layer.dilation, groups)
            else:
                maps = layer(maps)
        return maps.reshape(len(images), -1, *maps.shape[2:])


def _is_thin(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):  # A hook, such as pruning's, expects one image's channels.
        return layer.in_channels < VECTOR_LANES and not layer._forward_hooks
    return isinstance(layer, nn.ReLU | nn.MaxPool2d) and not layer._forward_hooks


def with_images_abreast(model: nn.Module) -> nn.Module:
    """A faster form, on the same weights, of a built-in model that begins as LeNet5 does; else the model itself."""
    if not isinstance(model, Classifier) or type(model.network) is not nn.Sequential:
        return model
    layers = list(model.network)
    thin = list(takewhile(_is_thin, layers))
    if not thin:
        return model
    for place, pair in enumerate(pairwise(list(thin))):
        # The two commute, and pooling first leaves the ReLU a quarter of the values.
        if isinstance(pair[0], nn.ReLU) and isinstance(pair[1], nn.MaxPool2d):
            thin[place : place + 2] = pair[::-1]
    network = nn.Sequential(_Abreast(thin), *layers[len(thin) :])
    return Classifier(network, model.mean.flatten().tolist(), model.std.flatten().tolist())
