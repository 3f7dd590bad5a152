"""Shared Adversarial Unlearning."""

import copy

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Suspect
from trojbench_plugins.components.tuning import TuningRepair

TINY = 1e-6


class SharedUnlearning(TuningRepair):
    """Finds perturbations that mislead the model and its original in the same way, and unlearns those mistakes."""

    title = "SAU, shared adversarial unlearning"
    citation = "Wei, Zhang, Zha and Wu, Shared Adversarial Unlearning, NeurIPS 2023"

    steps: int = Field(80, ge=1, le=1_000_000)
    """Number of training steps."""
    batch: int = Field(48, ge=2, le=8192)
    """Number of images in each step."""
    lr: float = Field(1e-4, gt=0)
    """Learning rate of the Adam optimiser."""
    radius: float = Field(0.05, gt=0, le=1)
    """The search's L-infinity bound and step, for pixels in [0, 1]. The authors' 0.2 is in standard deviations."""
    search_steps: int = Field(5, ge=1, le=1000)
    """Number of steps in each search for perturbations."""
    misleading_weight: float = Field(0.01, ge=0)
    """Weight of misleading each model in the search, beside 1 for making the two models agree."""

    def repair(self, suspect: Suspect) -> nn.Module:
        model, original = suspect.model, copy.deepcopy(suspect.model).requires_grad_(False)

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            attacked = self.shared_examples(model, original, images, labels)
            clean_logits, logits = model(torch.cat([images, attacked])).float().chunk(2)
            before, after = original(torch.cat([images, attacked])).argmax(1).chunk(2)
            mistaken = (after != labels) & (after != before)
            repeated = logits.softmax(1).take_along_dim(after[:, None], 1)[:, 0]
            return functional.cross_entropy(clean_logits, labels) - ((1 + TINY - repeated).log() * mistaken).mean()

        self.minimise(suspect, torch.optim.Adam(model.parameters(), self.lr), loss, decay=False)
        return model

    def shared_examples(self, model: nn.Module, original: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        low, high = (images - self.radius).clamp(min=0), (images + self.radius).clamp(max=1)
        attacked = high.clone()
        for _ in range(self.search_steps):
            logits = torch.stack([network(attacked.requires_grad_()).float() for network in (model, original)])
            answers = logits.argmax(2)
            misled = answers != labels
            shared = misled.all(0) & (answers[0] == answers[1])
            right = logits.log_softmax(2).take_along_dim(labels.view(1, -1, 1), 2)[..., 0]
            loss = self.misleading_weight * (right * ~misled).mean(0) + jensen_shannon(logits) * ~shared
            (gradient,) = torch.autograd.grad(loss.sum(), attacked)
            attacked = (attacked.detach() - self.radius * gradient.sign()).clamp(low, high)
        return attacked


def jensen_shannon(logits: Tensor) -> Tensor:
    """The divergence for each image, from logits of 2 x images x classes."""
    shares = logits.softmax(2).clamp(min=1e-8)
    return (shares * (shares.log() - shares.mean(0).log())).sum(2).mean(0)
