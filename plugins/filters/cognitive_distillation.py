"""Cognitive Distillation."""

import torch
from pydantic import Field
from torch import Tensor

from trojbench import DataFilter, Suspect, TrainingSet
from trojbench.toolkit.pixels import batches


class CognitiveDistillation(DataFilter):
    """Finds the least of each image that keeps the model's logits, and suspects an image of which little is needed."""

    title = "Cognitive Distillation"
    citation = "Huang et al., Distilling Cognitive Backdoor Patterns within an Image, ICLR 2023"

    steps: int = Field(100, ge=1)
    """Number of optimisation steps on each image's mask. Each takes a forward and a backward pass."""
    lr: float = Field(0.1, gt=0)
    """Learning rate of the Adam optimiser on the masks."""
    sparsity: float = Field(0.01, ge=0)
    """The weight of the mask's L1 norm."""
    smoothness: float = Field(10, ge=0)
    """The weight of the mask's total variation."""

    def score(self, suspect: Suspect, training_set: TrainingSet) -> Tensor:
        scores, done = torch.empty(len(training_set)), 0
        for images in batches(training_set.images, suspect.device):
            scores[done : done + len(images)] = -self.masks(suspect, images).sum((1, 2, 3)).cpu()
            done += len(images)
            suspect.progress(done / len(scores))
        return scores

    def masks(self, suspect: Suspect, images: Tensor) -> Tensor:
        """N x 1 x H x W, in [0, 1]. Outside its mask, an image gets a new random colour at each step."""
        with torch.no_grad():
            logits = suspect.model(images)
        raw = torch.ones_like(images[:, :1], requires_grad=True)
        optimiser = torch.optim.Adam([raw], self.lr, betas=(0.1, 0.1))
        for _ in range(self.steps):
            masks = (raw.tanh() + 1) / 2
            colours = torch.rand(*images.shape[:2], 1, 1, generator=suspect.rng).to(images.device)
            change = (suspect.model(colours.lerp(images, masks)) - logits).abs().mean(1).sum()
            variation = sum(masks.diff(dim=axis).square().sum() for axis in (2, 3)) / masks[0].numel()
            optimiser.zero_grad()
            (change + self.sparsity * masks.sum() + self.smoothness * variation).backward()
            optimiser.step()
        return (raw.detach().tanh() + 1) / 2
