"""timm's classifiers, adapted to small images."""

from functools import cache
from typing import Any, NamedTuple

import timm
import torch
from timm.layers import ClassifierHead, PatchEmbed
from torch import nn

SMALL_SIDE = 64
PATCHES_A_SIDE = 7


class Stem(NamedTuple):
    conv: str
    """The name of a network's first convolution, which is strided."""
    pool: tuple[str, nn.MaxPool2d] | None
    """The max-pool that follows it, with its name."""


def create(name: str, shape: tuple[int, int, int], classes: int, adapt: bool = True) -> nn.Module:
    """A randomly initialised network. Without `adapt` it keeps the layers that timm's own weights expect."""
    channels, height, width = shape
    name = name.partition(".")[0]
    options: dict[str, Any] = {"num_classes": classes, "in_chans": channels}
    has_fixed_size = fixed_size(name) is not None
    if has_fixed_size:
        options["img_size"] = height if height == width else (height, width)
        if adapt and (patch := _stock_patch(name)):
            options |= _patch_options(patch, height, width)
    if not adapt or has_fixed_size or min(height, width) > SMALL_SIDE:
        return timm.create_model(name, **options)
    if timm.models.is_model_in_modules(name, ["vgg"]):
        # The hidden layers are about to be dropped; at full width they take a second to initialise.
        return _shrink_head(timm.create_model(name, mlp_ratio=1 / 4096, **options), classes)
    network = timm.create_model(name, **options)
    _keep_resolution(network)
    return network


def fixed_size(name: str) -> tuple[int, int] | None:
    """The stock image size of a network whose weights depend on it, such as a ViT."""
    config = timm.get_pretrained_cfg(name.partition(".")[0])
    return config.input_size[1:] if config and config.fixed_input_size else None


@cache
def _stock_patch(name: str) -> int | None:
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        embedding = getattr(timm.create_model(name), "patch_embed", None)
    return embedding.patch_size[0] if isinstance(embedding, PatchEmbed) else None


def _patch_options(stock: int, height: int, width: int) -> dict[str, Any]:
    """The largest patch that tiles the image at least seven times a side; failing that, pad the image."""
    largest = max(1, min(stock, min(height, width) // PATCHES_A_SIDE))
    for patch in range(largest, largest // 2, -1):
        if height % patch == 0 and width % patch == 0:
            return {"patch_size": patch}
    return {"patch_size": largest, "dynamic_img_pad": True, "dynamic_img_size": True}


def _shrink_head(network: Any, classes: int) -> nn.Module:
    """One linear layer in place of the 120 million weights that expect a 7x7 map."""
    for layer in network.features:
        if isinstance(layer, nn.MaxPool2d):
            layer.ceil_mode = True
    network.pre_logits = nn.Identity()
    network.head_hidden_size = network.num_features
    network.head = ClassifierHead(network.num_features, classes)
    return network


@cache
def stock_stem(name: str) -> Stem | None:
    """The stem of timm's own form of a network, if it is one that halves the image."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        network = timm.create_model(name.partition(".")[0])
    stem = _stem(network)
    return stem if stem and network.get_submodule(stem.conv).stride == (2, 2) else None


def _stem(network: nn.Module) -> Stem | None:
    layers = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.MaxPool2d)]
    strided = [(name, layer) for name, layer in layers if layer.stride not in (1, (1, 1))]
    if not strided or strided[0] != layers[0]:
        return None
    pools = [(name, layer) for name, layer in strided[1:2] if isinstance(layer, nn.MaxPool2d)]
    return Stem(strided[0][0], pools[0] if pools else None)


def _keep_resolution(network: nn.Module) -> None:
    """Give a strided stem a 3x3 kernel at stride 1, and drop the pooling that follows it."""
    stem = _stem(network)
    if stem is None:
        return
    conv = network.get_submodule(stem.conv)
    if isinstance(conv, nn.Conv2d):
        small = nn.Conv2d(conv.in_channels, conv.out_channels, 3, 1, 1, bias=conv.bias is not None)
        network.set_submodule(stem.conv, small)
    if stem.pool:
        network.set_submodule(stem.pool[0], nn.Identity())
