"""Loads a classifier that was trained elsewhere. A file never chooses code to run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from trojbench import registry
from trojbench.data.pictures import Shape
from trojbench.errors import InputError, UnsupportedError, validated
from trojbench.models import timm_folders
from trojbench.models.architectures import (
    SMALL_NETWORKS,
    Classifier,
    brief,
    check_name,
    count_outputs,
    create_network,
    is_builtin,
    shape_text,
)
from trojbench.models.limits import check_classes, check_shape
from trojbench.models.logits import as_logits
from trojbench.models.normalisation import Channels, parse_normalisation
from trojbench.models.weights import Match, read_metadata, read_tensors
from trojbench.models.wrapping import Wrapping

FIRST_GUESS_CLASSES = 10
TORCHVISION = "torchvision.models:"


@dataclass(frozen=True)
class Loaded:
    """A model from pixels in [0, 1] to logits, in eval mode on the CPU, and how to prepare its images."""

    model: nn.Module
    arch: str
    shape: Shape
    classes: int = 0
    class_names: tuple[str, ...] = ()
    crop: float = 1.0
    mean: Channels = None
    std: Channels = None
    notes: tuple[str, ...] = ()


class Export(BaseModel):
    """The metadata of a file that trojbench wrote."""

    arch: str
    shape: Shape
    classes: int
    class_names: tuple[str, ...] = ()
    wrapping: Wrapping | None = None


def load_model(
    source: str | Path,
    arch: str | None,
    image_shape: Shape,
    mean: Channels = None,
    std: Channels = None,
    size: int | None = None,
) -> Loaded:
    """Load a weights file, an ONNX file, a timm folder or an `hf-hub:` name.

    The model takes images of `size`, else of the size that its file states, else of `image_shape`. Without `arch`,
    the file's own architecture is used if it is built in.
    """
    mean, std = parse_normalisation(mean, std)
    shape = _resized(image_shape, size)
    check_shape(shape)
    on_hub = str(source).startswith(timm_folders.HUB_PREFIXES)
    path = timm_folders.download(str(source)) if on_hub else Path(source).expanduser()
    with torch.random.fork_rng(devices=[]):
        if path.is_dir():
            bare = _from_timm(path, timm_folders.weights_file(path), size)
        elif path.suffix.lower() == ".onnx":
            from trojbench.models.onnx_models import import_onnx

            network, shape = import_onnx(path, shape)
            bare = Loaded(network, "onnx", shape)
        elif arch := arch or stated_arch(path):
            bare = _from_weights(path, arch, shape, size, normalised=mean is not None)
        else:
            bare = _from_timm(path.parent, path, size)
    if mean is None:
        mean, std = parse_normalisation(bare.mean, bare.std)
    if mean and std and max(len(mean), len(std)) > bare.shape[0]:
        raise InputError("The model takes grey images, so mean and std must be one number each.")
    model = Classifier(bare.model.float(), mean or (0.0,), std or (1.0,)).eval()
    trial = torch.rand(2, *bare.shape, generator=torch.Generator().manual_seed(0))
    classes = count_outputs(model, trial, bare.arch)
    check_classes(classes)
    return replace(bare, model=as_logits(model, trial), classes=classes, mean=mean, std=std)


def stated_arch(file: Path, allowed: Sequence[str] = ()) -> str | None:
    """The architecture in the metadata of a file that trojbench wrote. None where timm's config lies beside it."""
    if export := _export(file):
        return approved(export.arch, allowed, str(file), file.parent)
    if file.name in timm_folders.WEIGHTS and (file.parent / timm_folders.CONFIG).is_file():
        return None
    read_tensors(file)  # What is wrong with the file itself comes first.
    raise InputError(f"{file} holds weights alone. Give one --arch: a timm name, module:factory or file.py:factory.")


def approved(arch: str, allowed: Sequence[str], origin: str, folder: Path) -> str:
    """An architecture that a file names, if it is a library's or the user has named it too."""
    if ":" not in arch:
        check_name(arch)
        return arch
    if arch.startswith(TORCHVISION):
        from torchvision import models

        if arch.removeprefix(TORCHVISION) in models.list_models(models):
            return arch
    meanings = {registry.portable(arch), registry.portable(str(folder / arch))}
    for given in allowed:
        if registry.portable(given) in meanings:
            return given
    raise InputError(
        f"{origin} names the architecture {arch}, which is code, and a file never chooses code to run. "
        f"If you trust that code, name it yourself with --arch."
    )


def _resized(shape: Shape, size: int | None) -> Shape:
    return shape if size is None else (shape[0], size, size)


def _from_timm(folder: Path, file: Path, size: int | None) -> Loaded:
    config = timm_folders.read_config(folder)
    network = config.create()
    match = Match.of(network.state_dict(), read_tensors(file))
    _restore(network, match, file, config.architecture)
    shape, crop = _resized(config.input_size, size), min(1.0, config.crop_pct)
    return Loaded(network, config.architecture, shape, 0, config.class_names, crop, config.mean, config.std)


def _from_weights(file: Path, arch: str, shape: Shape, size: int | None, normalised: bool) -> Loaded:
    tensors, export = read_tensors(file), _export(file)
    shape, classes = (export.shape, export.classes) if export else (shape, FIRST_GUESS_CLASSES)
    mean = std = None
    is_ours = {name.partition(".")[0] for name in tensors} == {"network", "mean", "std"}
    if normalised and (is_ours or export):
        raise InputError(f"{file} holds its own normalisation. Leave out mean and std.")
    if export and export.wrapping:
        return Loaded(export.wrapping.restore(arch, tensors, file), arch, shape, 0, export.class_names)
    if is_ours:
        mean, std = tensors.pop("mean").flatten().tolist(), tensors.pop("std").flatten().tolist()
    attempts, errors = [], []
    for variant_shape, adapt in _variants(arch, shape, is_ours):
        try:
            attempts.append(_fit(arch, variant_shape, classes, adapt, tensors))
        except UnsupportedError as error:
            errors.append(error)
            continue
        if not attempts[-1][1].problems():
            break
    if not attempts:
        raise errors[0]
    network, match, shape = min(attempts, key=lambda attempt: len(attempt[1].problems()))
    _restore(network, match, file, f"{arch} for {shape_text(shape)} images")
    unused = [name for name, tensor in tensors.items() if tensor.ndim and not name.startswith(match.prefix)]
    notes = [f"Tensors outside {match.prefix!r}, such as {name!r}, were not loaded." for name in unused[:1]]
    class_names = export.class_names if export else ()
    return Loaded(network, arch, _resized(shape, size), 0, class_names, 1.0, mean, std, tuple(notes))


def _export(file: Path) -> Export | None:
    metadata = read_metadata(file)
    if "trojbench" not in metadata:
        return None
    try:
        content = json.loads(metadata["trojbench"])
    except ValueError:
        raise InputError(f"The metadata of {file} is not valid JSON.") from None
    export = validated(Export, content, f"{file.name}: ")
    check_shape(export.shape)
    check_classes(export.classes)
    if export.wrapping and (export.wrapping.task.shape, export.wrapping.task.classes) != (export.shape, export.classes):
        raise InputError(f"The metadata of {file} contradicts itself.")
    return export


def _variants(arch: str, shape: Shape, is_ours: bool) -> Iterator[tuple[Shape, bool]]:
    """The input shapes that the weights may be for, each with whether timm's network was adapted to it."""
    yield shape, is_ours
    if not is_ours and arch not in SMALL_NETWORKS and is_builtin(arch):
        from trojbench.models.timm_models import fixed_size

        yield shape, True
        if size := fixed_size(arch):
            yield (shape[0], *size), False


def _fit(
    arch: str, shape: Shape, classes: int, adapt: bool, tensors: Mapping[str, Tensor]
) -> tuple[nn.Module, Match, Shape]:
    """Build the network; and again if the tensors that do not fit tell another class or channel count."""
    network = create_network(arch, shape, classes, adapt)
    match = Match.of(network.state_dict(), tensors)
    guess = (shape, classes)
    for expected, found in match.misshapen().values():
        if len(expected) == len(found) > 0 and expected[0] == guess[1] and expected[1:] == found[1:]:
            classes = found[0]
        if len(expected) == len(found) > 1 and expected[1] * 3 in (found[1], found[1] * 9) and expected[0] == found[0]:
            shape = (3 if found[1] > expected[1] else 1, *shape[1:])
    if (shape, classes) != guess:
        check_classes(classes)
        network = create_network(arch, shape, classes, adapt)
        match = Match.of(network.state_dict(), tensors)
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is not None and first.in_channels in (1, 3):
        shape = (first.in_channels, *shape[1:])
    return network, match, shape


def _restore(network: nn.Module, match: Match, file: Path, description: str) -> None:
    if problems := match.problems():
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"{file} does not fit {description}: {'; '.join(problems[:3])}{more}.")
    try:
        network.load_state_dict(match.state())
    except RuntimeError as error:
        raise InputError(f"{file} does not fit {description}: {brief(error)}") from None
