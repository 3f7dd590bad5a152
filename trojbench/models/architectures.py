"""Builds a classifier from its name."""

import inspect
import warnings
from annotationlib import Format
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trojbench.api.errors import InputError, UnsupportedError, reported, unknown_name
from trojbench.config import registry
from trojbench.models import cifar
from trojbench.models.narrow import densenet29, resnet18_half, vgg16_half
from trojbench.models.outputs import Key, Scores, find_scores, select_scores
from trojbench.models.small import lenet5, resnet9

SMALL_NETWORKS: dict[str, Callable[..., nn.Module]] = {
    build.__name__: build for build in (lenet5, resnet9, resnet18_half, vgg16_half, densenet29)
}
FALLBACK_SIDES = (32, 64, 128, 224, 256, 384)
TORCHVISION = "torchvision.models:"


class Classifier(nn.Module):
    """A network behind its normalisation, so that it takes pixels in [0, 1]. `key` picks its class scores."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float], key: Key = None) -> None:
        super().__init__()
        self.network = network
        self.key = key
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return select_scores(self.network((images - self.mean) / self.std), self.key)


def build(arch: str, shape: Sequence[int], classes: int, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    """A classifier from pixels in [0, 1] to logits, initialised from torch's global seed."""
    key = None if is_builtin(arch) else _check(arch, tuple(shape), classes)
    return Classifier(create_network(arch, shape, classes), mean, std, key)


def is_builtin(arch: str) -> bool:
    """Whether the name is one of ours or timm's, so that it runs none of the user's code."""
    return _own_factory(arch) is not None or is_timm(arch)


def is_timm(arch: str) -> bool:
    if _own_factory(arch) or ":" in arch:
        return False
    import timm

    return timm.is_model(arch)


def check_name(arch: str) -> None:
    """Refuse a name that is neither built in nor of the form `module:factory`."""
    if ":" not in arch and not is_builtin(arch):
        import timm

        if arch.endswith(".py"):
            raise InputError(f"Name the function that builds the model, as in {arch}:factory.")
        if arch.lower().startswith(("wrn", "wideresnet")):
            raise InputError(
                f"Unknown architecture {arch!r}. A WideResNet is named wrnDEPTH_WIDTH, as in wrn28_10, "
                "and its depth is one of 10, 16, 22, 28 and so on."
            )
        known = [*SMALL_NETWORKS, *cifar.NETWORKS, *cifar.USUAL_WIDE_NAMES, *timm.list_models()]
        raise unknown_name("architecture", arch, known)


def create_network(arch: str, shape: Sequence[int], classes: int, adapt: bool = True) -> nn.Module:
    """The bare network, without normalisation. `adapt` fits a timm network to small images."""
    check_name(arch)
    channels, height, width = shape
    size = _workable_size(arch, channels, height, width) if adapt and is_timm(arch) else (height, width)
    network = create_at_size(arch, (channels, *size), classes, adapt)
    return network if size == (height, width) else nn.Sequential(nn.Upsample(size, mode="bilinear"), network)


def _own_factory(arch: str) -> Callable[..., nn.Module] | None:
    return SMALL_NETWORKS.get(arch) or cifar.factory(arch)


def create_at_size(arch: str, shape: tuple[int, int, int], classes: int, adapt: bool) -> nn.Module:
    """The network for images of this very size, whether or not it can take them."""
    if own := _own_factory(arch):
        return _call(own, num_classes=classes, in_chans=shape[0], img_size=shape[1:])
    factory = None if is_builtin(arch) else registry.import_object(arch)
    with reported(f"{arch} cannot be built for {shape_text(shape)} images", kind=UnsupportedError):
        if factory is None:
            from trojbench.models import timm_models

            return timm_models.create(arch, shape, classes, adapt)
        size = shape[1] if shape[1] == shape[2] else shape[1:]
        network = _call(factory, num_classes=classes, in_chans=shape[0], img_size=size)
    if not isinstance(network, nn.Module):
        raise InputError(f"{arch} must return a torch.nn.Module, not {type(network).__name__}.")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        trial_pass(network.eval(), torch.zeros(2, *shape), arch)  # Gives lazy layers their weights.
    return network


@cache
def _workable_size(arch: str, channels: int, height: int, width: int) -> tuple[int, int]:
    """The images' own size if the timm network takes it, else the smallest larger square that it does take."""
    errors = []
    for size in [(height, width), *((side, side) for side in FALLBACK_SIDES if side >= max(height, width))]:
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
                network = create_at_size(arch, (channels, *size), 2, adapt=True)
                count_outputs(network.eval(), torch.zeros(2, channels, *size), arch)
            return size
        except UnsupportedError as error:
            errors.append(error)
    raise errors[0]


def trial_pass(model: nn.Module, images: Tensor, name: str) -> Any:
    with reported(f"{name} cannot take {shape_text(images.shape[1:])} images", kind=UnsupportedError), torch.no_grad():
        return model(images)


def scores_only(network: nn.Module, images: Tensor, name: str, classes: int | None = None) -> tuple[nn.Module, int]:
    """The network, wrapped if it returns anything but float32 class scores, and their number. Refused with none."""
    output = trial_pass(network, images, name)
    key = None if isinstance(output, Tensor) else find_scores(network, images, classes)
    count = _count_classes(select_scores(output, key), images, name)
    is_plain = isinstance(output, Tensor) and output.dtype == torch.float32
    return network if is_plain else Scores(network, key).eval(), count


def count_outputs(model: nn.Module, images: Tensor, name: str) -> int:
    """Run a trial pass, and refuse a model that does not give a row of class scores for each image."""
    return _count_classes(trial_pass(model, images, name), images, name)


def _count_classes(outputs: Any, images: Tensor, name: str) -> int:
    if not isinstance(outputs, Tensor):
        raise UnsupportedError(f"{name} must return class scores, but its {type(outputs).__name__} holds none.")
    if outputs.ndim != 2 or len(outputs) != len(images) or outputs.shape[1] < 2:
        raise UnsupportedError(
            f"{name} must return two or more class scores for each image; "
            f"for {len(images)} images it returns shape {tuple(outputs.shape)}."
        )
    return outputs.shape[1]


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _call(factory: Callable[..., Any], **offered: Any) -> Any:
    parameters = inspect.signature(factory, annotation_format=Format.STRING).parameters
    accepted = {name: value for name, value in offered.items() if name in parameters}
    # torchvision's factories take the class count through **kwargs.
    if getattr(factory, "__module__", "").startswith("torchvision."):
        accepted["num_classes"] = offered["num_classes"]
    return factory(**accepted)


@cache
def _check(arch: str, shape: tuple[int, ...], classes: int) -> Key:
    """Refuse a user's network that does not suit the data. Returns the key of its class scores."""
    images = torch.zeros(2, *shape)
    # On a copy and with a forked generator, so that the first model built equals later ones of the same seed.
    with torch.random.fork_rng(devices=[]):
        network = create_network(arch, shape, classes).eval()
        output, key = trial_pass(network, images, arch), None
        # Auxiliary outputs often appear in training mode alone, where a network may need more than two images.
        with suppress(Exception):
            key = find_scores(network.train(isinstance(output, Tensor)), images, classes)
    outputs = _count_classes(select_scores(output, key), images, arch)
    if outputs != classes:
        raise UnsupportedError(
            f"{arch} has {outputs} outputs, but the data has {classes} classes. Let its factory take `num_classes`."
        )
    return key
