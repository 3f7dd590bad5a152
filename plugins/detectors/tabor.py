"""TABOR."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench_plugins.components.inversion.descent import Goals, Smallest, chunks, descend
from trojbench_plugins.components.inversion.families import MASKED
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.inversion.sizes import low_outlier_index, size_evidence
from trojbench_plugins.components.progress import Progress, of_rows
from trojbench_plugins.detectors.nc import NeuralCleanse

TESTS = 4
"""Batches on which each trigger's quality is measured."""
LEAST_ACCURACY = 0.05
"""Keeps the logarithm of an accuracy finite."""


class Tabor(NeuralCleanse):
    """Searches for triggers that are small, compact, off the object and work alone, and ranks them by that quality."""

    version = 2
    title = "TABOR"
    citation = "Guo, Wang, Xing, Du and Song, TABOR, ICDM 2020"

    steps: int = Field(200, ge=1, le=100_000)
    """Number of optimisation steps for each class."""
    batch: int = Field(12, ge=1, le=1024)
    """Number of images for each class in a step."""
    mask_norm: float = Field(0.5, ge=0)
    """Weight of the mask's elastic-net norm. Like the other five weights, it is multiplied by the size penalty."""
    pattern_norm: float = Field(0.005, ge=0)
    """Weight of the elastic-net norm of the pattern outside the mask."""
    mask_roughness: float = Field(0.25, ge=0)
    """Weight of the squared differences between the mask's neighbouring pixels."""
    pattern_roughness: float = Field(0.005, ge=0)
    """Weight of the squared differences between the pattern's neighbouring pixels outside the mask."""
    blocking: float = Field(5.0, ge=0)
    """Weight of the loss on the true label once the mask is cut out of the image."""
    standalone: float = Field(5.0, ge=0)
    """Weight of the loss on the target for the trigger alone, on black."""
    threshold: float = Field(0.1, gt=0, lt=1)
    """The share of the mask's peak above which a pixel counts as part of the trigger."""
    gap: bool = False
    """Whether to score the model by the median minus the minimum over classes. The paper takes the anomaly index."""

    def scan(self, suspect: Suspect) -> Evidence:
        network = Network(suspect)
        goals = Goals.every_pair(suspect) if self.pairs else Goals.every_target(suspect)
        runs = chunks(len(goals), self.batch + self.cut_outs + 1, network, suspect)
        found = (
            self.invert(suspect, network, goals[rows], of_rows(suspect.progress, rows, len(goals))) for rows in runs
        )
        # The measure is the logarithm of a product, which stands in for the size. It is 0 at this product.
        unit = suspect.images[0, 0].numel() ** 2
        evidence = size_evidence(suspect, MASKED, goals, found, full=2 * unit / LEAST_ACCURACY**3)
        if evidence.class_statistics is None:
            return evidence
        measure = (evidence.class_statistics / unit).log()
        score = evidence.score if self.gap else low_outlier_index(measure[goals.targets.unique()])
        return replace(evidence, class_statistics=measure, score=score)

    @property
    def cut_outs(self) -> int:
        """The images of a batch that the blocking term sees."""
        return max(1, self.batch // 4)

    def invert(self, suspect: Suspect, network: Network, goals: Goals, progress: Progress) -> Smallest:
        values = MASKED.start(len(goals), suspect.images.shape[1:], suspect.rng).to(suspect.device)
        best = Smallest(values, self.penalty / suspect.images[0, 0].numel(), self.success, self.gain)

        def loss(indices: Tensor) -> Tensor:
            logits, terms = self.regularised(network, goals, values, suspect.images[indices], suspect.labels[indices])
            return goals.cross_entropy(logits) + best.penalise(values, terms, goals.success(logits))

        schedule = goals.draw(suspect, self.steps, self.batch)
        descend(suspect, [values], loss, schedule, self.learning_rate, progress=progress)
        flaws = self.flaws(suspect, network, goals, best.values)
        best.sizes = torch.where(best.sizes.isfinite(), flaws, torch.inf)
        return best

    def regularised(
        self, network: Network, goals: Goals, values: Tensor, images: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The logits of the triggered images, and each trigger's weighted sum of the regularisers."""
        mask, pattern = MASKED.mask(values), MASKED.pattern(values)
        outside = (1 - mask) * pattern
        blocked = images[:, : self.cut_outs] * (1 - mask)[:, None]
        views = [MASKED.apply(values, images), blocked, (mask * pattern)[:, None]]
        logits, cut_out, alone = network(torch.cat(views, 1)).split([view.shape[1] for view in views], 1)
        true_label = cut_out.log_softmax(2).take_along_dim(labels[:, : self.cut_outs, None], 2)
        return logits, (
            self.mask_norm * elastic_net(mask)
            + self.pattern_norm * elastic_net(outside)
            + self.mask_roughness * roughness(mask)
            + self.pattern_roughness * roughness(outside)
            - self.blocking * true_label.mean((1, 2))
            + self.standalone * goals.cross_entropy(alone)
        )

    def flaws(self, suspect: Suspect, network: Network, goals: Goals, values: Tensor) -> Tensor:
        """Each trigger's area times its outline, over its three accuracies: stamped, cut out and explained."""
        mask = MASKED.mask(values)
        region = (mask >= self.threshold * mask.amax((2, 3), keepdim=True)).float()
        area = region.sum((1, 2, 3))
        accuracies = []
        for indices in goals.draw(suspect, TESTS, self.batch):
            images = suspect.images[indices]
            stamped = MASKED.apply(values, images)
            logits, explained = explain(network, goals, stamped, area)
            intact = network.logits(images * (1 - region)[:, None]).argmax(2) == suspect.labels[indices]
            hits = goals.success(logits), intact.float().mean(1), goals.success(network.logits(explained))
            accuracies.append(torch.stack(hits))
        return area * roughness(region).clamp(min=1) / torch.stack(accuracies).mean(0).clamp(min=LEAST_ACCURACY).prod(0)


def explain(network: Network, goals: Goals, images: Tensor, area: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the images with all but the `area` pixels that add most to the target's logit made black."""
    images = images.detach().requires_grad_()
    with torch.enable_grad():
        logits = network(images)
        (gradient,) = torch.autograd.grad(goals.margins(logits).sum(), images)
    ranks = (gradient * images.detach()).sum(2).flatten(2).argsort(dim=2, descending=True, stable=True).argsort(2)
    return logits.detach(), images.detach() * (ranks < area[:, None, None]).view_as(images[:, :, :1])


def elastic_net(maps: Tensor) -> Tensor:
    return (maps.abs() + maps.square()).sum((1, 2, 3))


def roughness(maps: Tensor) -> Tensor:
    return torch.add(*(maps.diff(dim=axis).square().sum((1, 2, 3)) for axis in (2, 3)))
