"""The topological paper's baseline: neuron correlations without the topology."""

import math
from itertools import combinations_with_replacement
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench_plugins.components.correlations import persistence
from trojbench_plugins.components.correlations.probing import Probing, by_zone


class Correlation(Probing):
    """Learns from the correlation matrices of `topo`, reduced to their strongest entries between depths."""

    title = "Corr, neuron correlations without the topology"
    citation = "Zheng, Zhang, Wagner, Goswami and Chen. Topological Detection of Trojaned Neural Networks. NeurIPS 2021"

    version: ClassVar[int] = 2

    bands: int = Field(5, ge=1, le=32)
    """Number of groups of consecutive layers. Groups are compared since the order of single neurons is arbitrary."""
    strongest: float = Field(0.4, gt=0, le=1)
    """The share of the correlations between two bands that is averaged."""

    def scan(self, suspect: Suspect) -> Evidence:
        seen = self.probe(suspect)
        bands = seen.layers * self.bands // seen.depth
        rows = [
            self.reduce(persistence.damped_pearson(position, self.damping), bands[persistence.responsive(position)])
            for position in seen.activations
        ]
        return Evidence(features={"correlation": by_zone(torch.stack(rows), self.grid).float()})

    def reduce(self, correlations: Tensor, bands: Tensor) -> Tensor:
        """One value for each pair of bands; zero where they have no pair of neurons."""
        upper = torch.ones_like(correlations, dtype=torch.bool).triu(1)
        means = []
        for shallow, deep in combinations_with_replacement(range(self.bands), 2):
            block = correlations[upper & (bands == shallow)[:, None] & (bands == deep)]
            means.append(block.topk(math.ceil(self.strongest * len(block)), sorted=False).values.mean())
        return torch.stack(means).nan_to_num()
