"""Topological detection: the persistent homology of a model's neuron correlations."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench_plugins.components.correlations import persistence
from trojbench_plugins.components.correlations.probing import Probing, by_zone
from trojbench_plugins.components.correlations.stimuli import Stimuli


class Topological(Probing):
    """Learns from the shape of neuron correlations, and from the outputs, as patches move over the image."""

    title = "Topo, topological detection"
    citation = "Zheng, Zhang, Wagner, Goswami and Chen. Topological Detection of Trojaned Neural Networks. NeurIPS 2021"

    version: ClassVar[int] = 2

    variant: Literal["zones", "pooled", "per-position"] = "zones"
    """How persistence diagrams are made. `zones` makes one for each patch position, and summarises them over rings
    around the centre. `pooled` makes one of all stimuli, as the paper does. `per-position` uses distance correlation
    on a blank image, as the authors' code does. The last two use neither textures nor damping."""
    landmarks: int = Field(300, ge=4, le=3000)
    """The most neurons from which loops (H1) are computed. If there are more, this many are chosen, far apart."""

    def check(self, suspect: Suspect) -> None:
        persistence.require_gudhi()
        super().check(suspect)

    def stimuli(self, suspect: Suspect) -> Stimuli:
        stimuli = super().stimuli(suspect)
        if self.variant == "zones":
            return stimuli
        bases = stimuli.bases if self.variant == "pooled" else torch.zeros_like(stimuli.bases[:1])
        return Stimuli(bases, stimuli.paints[: self.levels], self.grid)

    def scan(self, suspect: Suspect) -> Evidence:
        seen = self.probe(suspect)
        response = by_zone(responses(seen.logits), self.grid)
        return Evidence(features={"topology": self.topology(seen.activations).float(), "response": response})

    def topology(self, activations: Tensor) -> Tensor:
        if self.variant == "pooled":
            return self.summary(persistence.pearson(activations.flatten(0, 2)))
        if self.variant == "per-position":
            return torch.cat([self.summary(persistence.distance_correlation(blank)) for blank in activations[:, 0]])
        rows = [self.summary(persistence.damped_pearson(position, self.damping)) for position in activations]
        return by_zone(torch.stack(rows), self.grid)

    def summary(self, correlations: Tensor) -> Tensor:
        return torch.from_numpy(persistence.summarise(persistence.diagram(1 - correlations.numpy(), self.landmarks)))


def responses(logits: Tensor) -> Tensor:
    """For each position, how far the patch moves the outputs, whichever class it favours."""
    centred = logits - logits.mean(-1, keepdim=True)
    shifts = centred - centred.mean(2, keepdim=True)
    swing = centred.amax(2) - centred.amin(2)
    push = shifts.mean(1)
    confidence = logits.log_softmax(-1).amax(-1)
    columns = [
        swing.amax((1, 2)),
        swing.mean(1).amax(1),
        swing.mean((1, 2)),
        push.amax((1, 2)),
        -push.amin((1, 2)),
        (confidence.amax(2) - confidence.amin(2)).mean(1),
    ]
    return torch.stack(columns, 1).log1p()
