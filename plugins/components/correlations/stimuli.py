"""Perturbed images, and what a model's neurons and logits do on them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trojbench import UnsupportedError
from trojbench.toolkit.tracing import watch, weighted_layers

BATCH_PIXELS = 2**17
TEXELS = 32


@dataclass(frozen=True)
class Stimuli:
    """Every base image with one cell of a grid in every paint, ordered by cell, base and paint."""

    bases: Tensor
    paints: Tensor
    """Whole images, from which the cell is copied."""
    grid: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.grid**2, len(self.bases), len(self.paints)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def batches(self, indices: Tensor | None = None) -> Iterator[Tensor]:
        """Build the stimuli a batch at a time, since all of them need not fit in memory."""
        device, (_, bases, paints) = self.bases.device, self.shape
        row, column = (torch.arange(side, device=device) * self.grid // side for side in self.bases.shape[2:])
        cell_of_pixel = row[:, None] * self.grid + column
        indices = torch.arange(len(self)) if indices is None else indices
        for batch in indices.to(device).split(batch_size(self.bases)):
            cell, base, paint = batch // (bases * paints), batch // paints % bases, batch % paints
            yield torch.where(cell_of_pixel == cell.view(-1, 1, 1, 1), self.paints[paint], self.bases[base])


def greys(image: Tensor, count: int) -> Tensor:
    return torch.linspace(0, 1, count).view(-1, 1, 1, 1).expand(-1, *image.shape).to(image)


def textures(image: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Random patterns of saturated colours, coarse enough that a model for large images does not see them as grey."""
    texels = torch.randint(2, (count, len(image), *(min(side, TEXELS) for side in image.shape[1:])), generator=rng)
    return nn.functional.interpolate(texels.to(image), image.shape[1:])


@dataclass(frozen=True)
class Recording:
    """A model's reactions, on the CPU. The leading axes follow the inputs; the last runs over neurons or classes."""

    activations: Tensor
    logits: Tensor
    layers: Tensor
    """Each neuron's layer, counted from 0 in the order in which the layers run."""
    depth: int
    """How many layers ran."""


def batch_size(images: Tensor) -> int:
    return max(4, BATCH_PIXELS // images[0, 0].numel())


@torch.no_grad()
def react(model: nn.Module, images: Tensor) -> Recording:
    """A neuron is one input channel of a Conv2d or Linear layer, at its largest over space or tokens."""
    # Some transformers feed a table of positions, of odd length, to a Linear layer. An even batch tells the two apart.
    batch = torch.cat([images, images[: len(images) % 2]])
    count = len(batch)
    layers: list[Tensor] = []

    def keep(channels_last: Tensor) -> Tensor:
        # Windowed attention folds its windows into the batch.
        if channels_last.dim() > 1 and len(channels_last) % count == 0:
            layers.append(channels_last.reshape(count, -1, channels_last.shape[-1]).amax(1))
        return channels_last.new_empty(0)

    weighted = weighted_layers(model)
    with (
        watch(
            [layer for layer in weighted if isinstance(layer, nn.Conv2d)], lambda call: keep(call.input.amax((2, 3)))
        ),
        watch([layer for layer in weighted if isinstance(layer, nn.Linear)], lambda call: keep(call.input)),
    ):
        logits = model(batch)[: len(images)]
    if not layers:
        raise UnsupportedError("the model has no Conv2d or Linear layer whose neurons can be read")
    widths = torch.tensor([layer.shape[1] for layer in layers])
    activations = torch.cat(layers, 1)[: len(images)].float().cpu()
    return Recording(activations, logits.float().cpu(), torch.repeat_interleave(widths), len(layers))


def record(model: nn.Module, batches: Iterable[Tensor], neurons: Tensor | slice = slice(None)) -> Recording:
    activations, logits = [], []
    for batch in batches:
        seen = react(model, batch)
        activations.append(seen.activations[:, neurons])
        logits.append(seen.logits)
    return Recording(torch.cat(activations), torch.cat(logits), seen.layers[neurons], seen.depth)


def choose_neurons(pilot: Recording, limit: int) -> Tensor:
    """At most `limit` neurons: an equal share for each layer, evenly spaced by variance so that order plays no part."""
    spread = pilot.activations.std(0, correction=0)
    layers = [(pilot.layers == layer).nonzero()[:, 0] for layer in range(pilot.depth)]
    chosen = []
    # Narrow layers go first and leave what they cannot use to the wider ones.
    for done, members in enumerate(sorted(layers, key=len)):
        share = min(len(members), limit // (len(layers) - done))
        limit -= share
        ranked = members[spread[members].argsort(stable=True)]
        chosen.append(ranked[(2 * torch.arange(share) + 1) * len(members) // max(1, 2 * share)])
    return torch.cat(chosen).sort().values
