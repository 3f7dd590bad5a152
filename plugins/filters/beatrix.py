"""Beatrix."""

import math
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Suspect, UnsupportedError
from trojbench.toolkit.pixels import batches, outputs
from trojbench.toolkit.tracing import Call, watch
from trojbench_plugins.components.input_filters import PreparedFilter

MOST_BOUNDS = 2**27
"""Gram entries over all powers and classes. Their two bounds take 1 GB."""


class Beatrix(PreparedFilter):
    """Suspects an input whose features' Gram matrices lie outside the range that its predicted class usually has."""

    title = "Beatrix, anomalies in Gram matrices"
    citation = "Ma, Wang, Sun, Xue, Wen and Xiang, The Beatrix Resurrections, NDSS 2023"

    powers: int = Field(8, ge=1, le=12)
    """The features are raised to each power from 1 to this."""
    deviations: float = Field(10, ge=0)
    """A Gram entry's usual range is its median, plus or minus this many median absolute deviations."""
    layer: str | None = None
    """Name of the module to read. By default it is the last convolution or BatchNorm before the maps last shrink."""

    def check(self, suspect: Suspect) -> None:
        channels = self._layer(suspect).channels
        if suspect.classes * self.powers * math.comb(channels + 1, 2) > MOST_BOUNDS:
            raise UnsupportedError(
                f"Gram matrices of {channels} channels for {suspect.classes} classes would take over 1 GB. "
                "Set beatrix.layer to a narrower layer"
            )

    def prepare(self, suspect: Suspect) -> nn.Module:
        grams = Grams(suspect.model, self._layer(suspect).module, self.powers)
        predicted = outputs(suspect.model, suspect.images).argmax(1)
        known, bounds = predicted.unique(), []
        for label in known:
            own = torch.cat([grams(batch)[1] for batch in batches(suspect.images[predicted == label], suspect.device)])
            median = own.median(0).values
            reach = self.deviations * (own - median).abs().median(0).values
            bounds.append(torch.stack([median - reach, median + reach]))
        return Excursion(grams, known, torch.stack(bounds))

    def _layer(self, suspect: Suspect) -> FeatureMap:
        with watch(suspect.model.modules(), _feature_map) as calls, torch.no_grad():
            suspect.model(suspect.images[:1])
        maps = list(filter(None, calls))
        if self.layer is not None:
            named = dict(suspect.model.named_modules()).get(self.layer)
            if not (maps := [each for each in maps if each.module is named]):
                raise UnsupportedError(f"the model has no module {self.layer!r} that gives a feature map")
            return maps[-1]
        # After a ReLU many entries are 0 for most images, and an excursion relative to 0 drowns out all others.
        if not (maps := [each for each in maps if each.signed and each.area > 1 and _convolves(each.module)]):
            raise UnsupportedError("Beatrix reads a convolution's feature map, and finds none but a patch embedding's")
        return next((each for each in reversed(maps) if each.area > maps[-1].area), maps[-1])


class FeatureMap(NamedTuple):
    module: nn.Module
    channels: int
    area: int
    signed: bool


def _feature_map(call: Call) -> FeatureMap | None:
    if not isinstance(call.output, Tensor) or call.output.ndim != 4:
        return None
    return FeatureMap(call.module, call.output.shape[1], call.output.shape[2:].numel(), bool(call.output.min() < 0))


def _convolves(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d):
        return not module.stride == module.kernel_size != (1, 1)
    return isinstance(module, nn.BatchNorm2d)


class Grams(nn.Module):
    """Each image's predicted class, and the upper triangles of its Gram matrices in one row."""

    def __init__(self, model: nn.Module, layer: nn.Module, powers: int) -> None:
        super().__init__()
        self.model, self.layer, self.powers = model, layer, powers

    @torch.no_grad()
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # In float64, since the high powers leave the range of float32.
        with watch([self.layer], lambda call: call.output.flatten(2).double()) as seen:
            labels = self.model(images).argmax(1)
        maps, raised, entries = seen[-1], torch.ones_like(seen[-1]), []
        rows, columns = torch.triu_indices(maps.shape[1], maps.shape[1], device=maps.device)
        for power in range(1, self.powers + 1):
            raised *= maps
            gram = (raised @ raised.mT)[:, rows, columns]
            entries.append((gram.sign() * gram.abs() ** (1 / power)).float())
        return labels, torch.cat(entries, 1)


class Excursion(nn.Module):
    """The mean distance of an entry beyond its range, relative to the bound that it crosses."""

    def __init__(self, grams: Grams, classes: Tensor, bounds: Tensor) -> None:
        super().__init__()
        self.grams, self.classes, self.bounds = grams, nn.Buffer(classes), nn.Buffer(bounds)

    def forward(self, images: Tensor) -> Tensor:
        return outputs(self._excursions, images)

    def _excursions(self, images: Tensor) -> Tensor:
        labels, entries = self.grams(images)
        known, index = (labels[:, None] == self.classes).max(1)
        lower, upper = self.bounds[index].unbind(1)
        beyond = (lower - entries).relu() / (lower.abs() + 1e-6) + (entries - upper).relu() / (upper.abs() + 1e-6)
        return beyond.mean(1).where(known, math.inf)
