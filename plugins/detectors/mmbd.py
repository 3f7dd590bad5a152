"""MM-BD."""

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench_plugins.components.inversion.descent import Goals, chunks, descend, for_every_class
from trojbench_plugins.components.inversion.network import GradientDefense, Network
from trojbench_plugins.components.progress import Progress, of_rows


class MaximumMargin(GradientDefense):
    """Suspects the class that some image can put furthest ahead of all others. It uses no clean image."""

    title = "MM-BD, maximum-margin backdoor detection"
    citation = "Wang, Xiang, Miller and Kesidis, MM-BD, IEEE S&P 2024"

    starts: int = Field(6, ge=1, le=1024)
    """Number of random images to start from, for each class."""
    steps: int = Field(120, ge=1, le=100_000)
    """Number of optimisation steps for each image."""
    learning_rate: float = Field(0.1, gt=0)
    """Learning rate of the Adam optimiser, on the pixels."""

    @property
    def needs_images(self) -> bool:
        return False

    def scan(self, suspect: Suspect) -> Evidence:
        network = Network(suspect)
        goals = Goals.every_class(suspect)
        runs = chunks(len(goals), self.starts, network, suspect)
        margins = torch.cat(
            [
                self.largest_margins(suspect, network, goals[rows], of_rows(suspect.progress, rows, len(goals)))
                for rows in runs
            ]
        )
        return Evidence(
            class_scores=for_every_class(suspect, goals, margins),
            score=float((margins.max() - margins.quantile(0.5)) / margins.abs().max().clamp(min=1e-6)),
            unfinished=suspect.out_of_time(),
        )

    def largest_margins(self, suspect: Suspect, network: Network, goals: Goals, progress: Progress) -> Tensor:
        images = torch.rand(len(goals), self.starts, *suspect.images.shape[1:], generator=suspect.rng).to(
            suspect.device
        )
        largest = images.new_full((len(goals),), -torch.inf)

        def loss(_: Tensor) -> Tensor:
            margins = goals.margins(network(images))
            largest.clamp_(min=margins.detach().amax(1))
            return -margins

        schedule = torch.arange(self.steps, device=suspect.device)
        descend(suspect, [images], loss, schedule, self.learning_rate, lambda: images.clamp_(0, 1), progress)
        return largest
