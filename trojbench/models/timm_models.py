"""timm's classifiers, adapted to small images."""

import re
from typing import Any

import timm
from timm.layers import ClassifierHead
from timm.models.vgg import VGG
from torch import nn

SMALL_SIDE = 64
PATCHES_A_SIDE = 7


def create(name: str, shape: tuple[int, int, int], classes: int, adapt: bool = True) -> nn.Module:
    """A randomly initialised network. Without `adapt` it keeps the layers that timm's own weights expect."""
    channels, height, width = shape
    name = name.partition(".")[0]
    options: dict[str, Any] = {"num_classes": classes, "in_chans": channels}
    patch = re.search(r"patch(\d+)", name)
    has_fixed_size = fixed_size(name) is not None
    if has_fixed_size:
        options["img_size"] = height if height == width else (height, width)
        if adapt and patch:
            options |= _patch_options(int(patch[1]), height, width)
    network = timm.create_model(name, **options)
    if adapt and not has_fixed_size and min(height, width) <= SMALL_SIDE:
        if isinstance(network, VGG):
            _shrink_head(network, classes)
        else:
            _keep_resolution(network)
    return network


def fixed_size(name: str) -> tuple[int, int] | None:
    """The stock image size of a network whose weights depend on it, such as a ViT."""
    config = timm.get_pretrained_cfg(name.partition(".")[0])
    return config.input_size[1:] if config and config.fixed_input_size else None


def _patch_options(stock: int, height: int, width: int) -> dict[str, Any]:
    """The largest patch that tiles the image at least seven times a side; failing that, pad the image."""
    largest = max(1, min(stock, min(height, width) // PATCHES_A_SIDE))
    for patch in range(largest, largest // 2, -1):
        if height % patch == 0 and width % patch == 0:
            return {"patch_size": patch}
    return {"patch_size": largest, "dynamic_img_pad": True, "dynamic_img_size": True}


def _shrink_head(network: VGG, classes: int) -> None:
    """One linear layer in place of the 120 million weights that expect a 7x7 map."""
    for layer in network.features:
        if isinstance(layer, nn.MaxPool2d):
            layer.ceil_mode = True
    network.set_submodule("pre_logits", nn.Identity())
    network.head_hidden_size = network.num_features
    network.head = ClassifierHead(network.num_features, classes)


def _keep_resolution(network: nn.Module) -> None:
    """Give a strided stem a 3x3 kernel at stride 1, and drop the pooling that follows it."""
    layers = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.MaxPool2d)]
    strided = [(name, layer) for name, layer in layers if layer.stride not in (1, (1, 1))]
    if not strided or strided[0] != layers[0]:
        return
    name, stem = strided[0]
    if isinstance(stem, nn.Conv2d):
        network.set_submodule(name, nn.Conv2d(stem.in_channels, stem.out_channels, 3, 1, 1, bias=stem.bias is not None))
    for name, layer in strided[1:2]:
        if isinstance(layer, nn.MaxPool2d):
            network.set_submodule(name, nn.Identity())
