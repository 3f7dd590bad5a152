"""Fine-Pruning."""

from itertools import pairwise

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils import prune

from trojbench import Repair, Suspect, UnsupportedError
from trojbench.toolkit.pixels import outputs
from trojbench.toolkit.tracing import trace, watch
from trojbench.toolkit.tuning import fine_tune
from trojbench_plugins.components.pruning import survivors


class FinePruning(Repair):
    """Prunes the last convolution's channels that clean images use least, then fine-tunes on those images."""

    title = "Fine-Pruning"
    citation = "Liu, Dolan-Gavitt and Garg, Fine-Pruning, RAID 2018"

    ratio: float | None = Field(None, ge=0, lt=1)
    """The share of the channels to prune. By default as many as `accuracy_drop` allows."""
    accuracy_drop: float = Field(0.04, ge=0, le=1)
    """Pruning stops before the accuracy on the clean images falls by more than this."""
    steps: int = Field(100, ge=0, le=1_000_000)
    """Number of fine-tuning steps, of 64 images each."""
    lr: float = Field(0.01, gt=0)
    """Starting learning rate of the SGD optimiser."""
    crop: int = Field(2, ge=0, le=64)
    """The largest random shift in fine-tuning, in pixels."""

    def check(self, suspect: Suspect) -> None:
        _reader(suspect)

    def repair(self, suspect: Suspect) -> nn.Module:
        (layer, channels), model = _reader(suspect), suspect.model
        weight = layer.weight.detach().clone()

        def mask(ratio: float) -> Tensor:
            kept = survivors([activity], ratio)[0].repeat_interleave(weight.shape[1] // channels)
            return kept.view(1, -1, *[1] * (weight.ndim - 2)).expand_as(weight)

        def accuracy(ratio: float) -> float:
            layer.weight.data = weight * mask(ratio)
            return float(outputs(model, suspect.images).argmax(1).eq(suspect.labels).double().mean())

        with watch([layer], lambda call: call.input.reshape(len(call.input), channels, -1).abs().mean(2)) as means:
            outputs(model, suspect.images)
        activity, ratio = torch.cat(means).mean(0), self.ratio
        if ratio is None:
            floor, step, ratio = accuracy(0) - self.accuracy_drop, max(1 / channels, 0.05), 0.0
            while ratio + step < 0.99 and accuracy(ratio + step) >= floor:
                ratio += step
        layer.weight.data = weight
        prune.custom_from_mask(layer, "weight", mask(ratio))
        fine_tune(model, suspect.images, suspect.labels, suspect.rng, steps=self.steps, lr=self.lr, crop=self.crop)
        prune.remove(layer, "weight")
        return model


def _reader(suspect: Suspect) -> tuple[nn.Conv2d | nn.Linear, int]:
    """The layer that reads the last convolution's channels, and their number.

    A channel is cut where it is read, which is past any skip path.
    """
    calls = trace(suspect.model, suspect.images[:2])
    weighted = [place for place, call in enumerate(calls) if isinstance(call.module, nn.Conv2d | nn.Linear)]
    readers = [place for before, place in pairwise(weighted) if isinstance(calls[before].module, nn.Conv2d)]
    if readers:
        layer, inputs, _ = calls[readers[-1]]
        channels = [call.output.shape[1] for call in calls[: readers[-1]] if call.output.ndim == 4][-1]
        assert isinstance(layer, nn.Conv2d | nn.Linear)
        if inputs.shape[:2] == (len(suspect.images[:2]), layer.weight.shape[1]) and inputs.shape[1] % channels == 0:
            return layer, channels
    raise UnsupportedError("Fine-Pruning needs a model whose last convolution feeds its head")
