"""Anti-Backdoor Learning."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import RobustTraining, Trainer
from trojbench.toolkit.pixels import outputs
from trojbench.toolkit.tuning import fine_tune

BATCH = 64


class AntiBackdoorLearning(RobustTraining):
    """Isolates the images that are learnt first, trains on the rest, and then unlearns the isolated ones."""

    title = "ABL, anti-backdoor learning"
    citation = "Li, Lyu, Koren, Lyu, Li and Ma, Anti-Backdoor Learning, NeurIPS 2021"

    early_share: float = Field(0.2, gt=0, lt=1)
    """The share of the recipe's epochs that come before the isolation."""
    gamma: float = Field(0.5, gt=0)
    """The level at which the loss is held in the epochs before the isolation."""
    isolation: float = Field(0.01, gt=0, lt=0.5)
    """The share of the images to isolate."""
    unlearning_epochs: int = Field(5, ge=0, le=10_000)
    """Number of passes over the isolated images in which they are unlearnt."""
    unlearning_lr: float = Field(5e-4, gt=0)
    """Starting learning rate of the SGD optimiser in the unlearning."""

    def train(self, trainer: Trainer) -> nn.Module:
        model, data = trainer.model, trainer.training_set
        trainer.fit(loss=self._held_loss, share=self.early_share)
        losses = functional.cross_entropy(outputs(model, data.images, data.device), data.labels, reduction="none")
        isolated, rest = losses.argsort(stable=True).tensor_split([max(2, round(self.isolation * len(data)))])
        trainer.fit(rest, share=1 - self.early_share)
        steps = self.unlearning_epochs * math.ceil(len(isolated) / BATCH)
        return fine_tune(model, *data.take(isolated), trainer.rng, steps=steps, lr=self.unlearning_lr, loss=_ascent)

    def _held_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Local gradient ascent: below `gamma`, a batch's loss is raised."""
        return (functional.cross_entropy(logits, labels) - self.gamma).abs()


def _ascent(logits: Tensor, labels: Tensor) -> Tensor:
    """-log(1 - p) of the label. The cross-entropy itself has no gradient left on images that are learnt this well."""
    others = logits.scatter(1, labels[:, None], -torch.inf)
    return (logits.logsumexp(1) - others.logsumexp(1)).mean()
