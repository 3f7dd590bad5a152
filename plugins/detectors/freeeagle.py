"""FreeEagle."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from trojbench import Defense, Evidence, Suspect, UnsupportedError
from trojbench_plugins.components.inversion.cuts import Cut, check_cut, find_cuts
from trojbench_plugins.components.inversion.descent import Goals, chunks, for_every_class, repeat
from trojbench_plugins.components.inversion.network import Network

NOISE_IMAGES = 3
LEAST_SPREAD = 0.01
"""Of the quartiles, as a share of the largest value. Among classes that tie, any difference would be an outlier."""


class FreeEagle(Defense):
    """Makes a middle layer's activations for each class, and suspects the class that the others leak most to."""

    title = "FreeEagle"
    citation = "Fu, Zhang, Ji, Wang, Lin, Feng and Yin, FreeEagle, USENIX Security 2023"

    depth: float = Field(0.4, gt=0, lt=1)
    """Where to cut the network: the share of its convolutions and linear layers that are left out."""
    steps: int = Field(1000, ge=1, le=100_000)
    """Number of optimisation steps for each class."""
    learning_rate: float = Field(0.01, gt=0)
    """Learning rate of the Adam optimiser, on the activations."""
    decay: float = Field(0.005, ge=0)
    """Weight decay of the activations that are optimised."""
    least_leak: bool = False
    """Whether to suspect the class whose own activations leak least, for a `depth` near 1. The paper does not."""

    @property
    def needs_images(self) -> bool:
        return False

    def check(self, suspect: Suspect) -> None:
        noise = with_noise(replace(suspect, rng=suspect.rng.clone_state()))
        check_cut(self.cut(noise), suspect.model, noise.images)
        if suspect.classes < 3:
            raise UnsupportedError("FreeEagle looks for an outlier among the classes, so it needs at least three")

    def scan(self, suspect: Suspect) -> Evidence:
        suspect = with_noise(suspect)
        cut, goals = self.cut(suspect), Goals.every_class(suspect)
        rectified = bool(cut.front(suspect.images).min() >= 0)
        runs = chunks(len(goals), 1, Network(suspect, tuned=False), suspect)
        found = torch.cat([self.posteriors(suspect, cut, goals[rows], rectified) for rows in runs])
        leaks = F.pad(found, (0, 0, 0, len(goals) - len(found)), value=torch.nan).fill_diagonal_(torch.nan)
        if self.least_leak:
            confidences = -leaks[: len(found)].nansum(1).clamp(min=1e-30).log()
            return Evidence(class_scores=for_every_class(suspect, goals, confidences), unfinished=suspect.out_of_time())
        tendencies = leaks.nanmean(0).nan_to_num()
        return Evidence(
            class_scores=tendencies,
            pair_scores=leaks,
            score=upper_outlier(tendencies),
            target=int(tendencies.argmax()),
            unfinished=suspect.out_of_time(),
        )

    def cut(self, suspect: Suspect) -> Cut:
        # Of cuts at one depth the last, which follows the activation function and any pooling.
        cuts = find_cuts(suspect.model, suspect.images[0])
        return min(reversed(cuts), key=lambda cut: abs(cut.depth - self.depth))

    def posteriors(self, suspect: Suspect, cut: Cut, goals: Goals, rectified: bool) -> Tensor:
        """Goals by classes: the tail's probabilities for the activations that are optimised for each goal."""
        dummies = torch.rand(len(goals), *cut.shape, generator=suspect.rng).to(suspect.device)
        optimiser = torch.optim.Adam(
            [dummies], self.learning_rate, weight_decay=self.decay, fused=True, capturable=dummies.is_cuda
        )

        def step(_: Tensor) -> None:
            optimiser.zero_grad()
            with torch.enable_grad():
                goals.cross_entropy(cut.tail(dummies)[:, None]).sum().backward(inputs=[dummies])
            optimiser.step()
            if rectified:
                dummies.detach().clamp_(min=0)

        repeat(suspect, [dummies], step, torch.arange(self.steps, device=suspect.device))
        suspect.progress(float(goals.targets[-1] + 1) / suspect.classes)
        return cut.tail(dummies).softmax(1)


def with_noise(suspect: Suspect) -> Suspect:
    """The suspect with noise in place of its images, so that they cannot affect the result."""
    noise = torch.rand(NOISE_IMAGES, *suspect.images.shape[1:], generator=suspect.rng).to(suspect.device)
    return replace(suspect, images=noise, labels=suspect.labels.new_zeros(len(noise)))


def upper_outlier(values: Tensor) -> float:
    """How far the largest value lies above the third quartile, in interquartile ranges."""
    first, third, largest = values.quantile(values.new_tensor([0.25, 0.75, 1])).tolist()
    return (largest - third) / max(third - first, LEAST_SPREAD * largest) if largest else 0.0
