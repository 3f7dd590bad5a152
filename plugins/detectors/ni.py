"""NeuronInspect."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from trojbench import Evidence, Suspect
from trojbench_plugins.components.inversion.backward import Rectifiers
from trojbench_plugins.components.inversion.descent import Goals, chunks, for_every_class
from trojbench_plugins.components.inversion.network import GradientDefense, Network
from trojbench_plugins.components.inversion.sizes import low_outlier_index
from trojbench_plugins.components.sampling import spread_sample

FEATURES = ("sparseness", "smoothness", "persistence")
TINY = 1e-30


class NeuronInspect(GradientDefense):
    """Suspects the class whose saliency maps are the smallest, the smoothest and the most alike across images."""

    version = 2
    title = "NeuronInspect"
    citation = "Huang, Alzantot and Srivastava, NeuronInspect, arXiv 2019"

    images: int = Field(100, ge=2, le=10_000)
    """Number of clean images whose saliency maps are computed."""
    threshold: float = Field(0.5, gt=0, lt=1)
    """The share of a map's peak above which a pixel counts as salient."""
    sparseness: float = Field(0.1, ge=0)
    """Weight of a saliency map's L1 norm."""
    smoothness: float = Field(1.0, ge=0)
    """Weight of the L1 norm of a saliency map's Laplacian."""
    persistence: float = Field(10.0, ge=0)
    """Weight of the pixels left by the XOR of a class's thresholded maps."""
    pairwise: bool = False
    """Whether to take the mean XOR of two saliency maps, where the paper takes the XOR of them all."""
    gap: bool = False
    """Whether to score the model by (median - minimum) / median, where the paper takes the anomaly index."""

    def scan(self, suspect: Suspect) -> Evidence:
        network = Network(suspect)
        images = suspect.images[spread_sample(suspect, self.images)]
        goals = Goals.every_class(suspect)
        runs = chunks(len(goals), len(images), network, suspect)
        features = torch.cat([self.describe(saliency(network, goals[rows], images)) for rows in runs])
        if not features.any():
            return Evidence(inconclusive="every saliency map is blank")
        combined = (features * features.new_tensor([self.sparseness, self.smoothness, self.persistence])).sum(1)
        judge = relative_gap if self.gap else low_outlier_index
        statistics = for_every_class(suspect, goals, combined)
        return Evidence(
            class_scores=-statistics,
            class_statistics=statistics,
            score=judge(combined),
            parts=dict(zip(FEATURES, map(judge, features.T), strict=True)),
            unfinished=suspect.out_of_time(),
        )

    def describe(self, maps: Tensor) -> Tensor:
        """Classes by `FEATURES`, in pixels, from maps of classes x images x H x W."""
        laplacian = maps.new_tensor([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
        edges = F.conv2d(maps.flatten(0, 1)[:, None], laplacian[None, None], padding=1).view_as(maps)
        count, salient = maps.shape[1], (maps > self.threshold).sum(1).float()
        differing = 2 * salient * (count - salient) / max(1, count * (count - 1)) if self.pairwise else salient % 2
        return torch.stack([maps.mean(1), edges.abs().mean(1), differing], 1).sum((2, 3))


def saliency(network: Network, goals: Goals, images: Tensor) -> Tensor:
    """Goals x images x H x W: the size of the rectified gradient of the target's logit, scaled to a peak of 1."""
    maps = []
    for batch in images.split(network.capacity):
        copies = batch.repeat(len(goals), 1, 1, 1, 1).requires_grad_()
        with torch.enable_grad():
            # A backdoor's neurons are silent on clean images, so the plain gradient does not show its trigger.
            with Rectifiers(open_from=0, positive=True):
                logits = network(copies)
            (gradient,) = torch.autograd.grad(goals.of_target(logits).sum(), copies)
        sizes = gradient.abs().amax(2)
        maps.append(sizes / sizes.amax((2, 3), keepdim=True).clamp(min=TINY))
    return torch.cat(maps, 1)


def relative_gap(statistics: Tensor) -> float:
    median = statistics.quantile(0.5)
    return float((median - statistics.min()) / median.clamp(min=TINY))
