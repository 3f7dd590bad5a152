"""What `topo` and `corr` share: their stimuli, their summary over positions and their classifier."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from trojbench import Defense, Scorer, Suspect, UnsupportedError
from trojbench_plugins.components.correlations.perceptron import fit_perceptron
from trojbench_plugins.components.correlations.stimuli import (
    Recording,
    Stimuli,
    choose_neurons,
    greys,
    react,
    record,
    textures,
)
from trojbench_plugins.components.sampling import spread_sample

PILOT_STIMULI = 128
ZONE_RADII = (0.5, 0.7, 0.9)
"""Where one zone ends and the next begins, as shares of the way from the centre cell to a corner cell."""


class Probing(Defense):
    """A detector that watches neurons while patches move over clean images."""

    images: int = Field(10, ge=1, le=100)
    """Number of clean images to perturb, spread over the classes."""
    grid: int = Field(7, ge=1, le=32)
    """Number of patch positions along each side of the image. A patch fills one cell of this grid."""
    levels: int = Field(4, ge=2, le=16)
    """Number of grey levels that the patch takes, from black to white."""
    textures: int = Field(6, ge=0, le=32)
    """Number of random patterns that the patch also takes. Grey alone does not set off a colourful trigger."""
    neurons: int = Field(200, ge=3, le=3000)
    """The most neurons to keep, shared equally between the layers."""
    damping: float = Field(0.05, ge=0, le=100)
    """The share of a neuron's variance between images that a patch must cause for its correlations to count."""

    def check(self, suspect: Suspect) -> None:
        react(suspect.model, suspect.images[:2])

    def stimuli(self, suspect: Suspect) -> Stimuli:
        bases = suspect.images[spread_sample(suspect, self.images)]
        paints = torch.cat([greys(bases[0], self.levels), textures(bases[0], self.textures, suspect.rng)])
        return Stimuli(bases, paints, self.grid)

    def probe(self, suspect: Suspect) -> Recording:
        """Reactions with the axes position, base image and paint."""
        stimuli = self.stimuli(suspect)
        sample = torch.randperm(len(stimuli), generator=suspect.rng)[:PILOT_STIMULI]
        neurons = choose_neurons(record(suspect.model, stimuli.batches(sample)), self.neurons)
        seen = record(suspect.model, stimuli.batches(), neurons)
        activations, logits = (values.unflatten(0, stimuli.shape) for values in (seen.activations, seen.logits))
        if not (activations.isfinite().all() and logits.isfinite().all()):
            raise UnsupportedError("the model's activations are not finite on the perturbed images")
        return Recording(activations, logits, seen.layers, seen.depth)

    def fit(self, features: np.ndarray, poisoned: np.ndarray) -> Scorer:
        return fit_perceptron(features, poisoned)


def by_zone(rows: Tensor, grid: int) -> Tensor:
    """Each column's maximum, minimum, mean and SD within each ring of positions; zeros for an empty ring.

    Clean models react most to the middle of an image, so a summary of all positions would hide a trigger at its edge.
    """
    offsets = torch.linspace(-1, 1, grid).square()
    radii = ((offsets[:, None] + offsets) / 2).sqrt().flatten()
    zones = torch.bucketize(radii, torch.tensor(ZONE_RADII))
    summary = rows.new_zeros(len(ZONE_RADII) + 1, 4, rows.shape[1])
    for zone in zones.unique():
        inside = rows[zones == zone]
        summary[zone] = torch.stack([inside.amax(0), inside.amin(0), inside.mean(0), inside.std(0, correction=0)])
    return summary.flatten()
