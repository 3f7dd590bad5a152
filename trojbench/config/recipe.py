"""How a model is trained."""

from typing import Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from trojbench.api.attack import TrainingMode
from trojbench.api.method import Settings

WARM_UP_SHARE = 0.25


class Recipe(Settings):
    """How a model is trained. Each data set has a recipe of its own, which overrides some of these defaults."""

    training: TrainingMode = "standard"
    """Whether to train on the images as they are, or on PGD adversarial examples. Set it with `--training`."""
    epochs: int = Field(default=10, ge=1, le=10_000)
    """Number of epochs to train for."""
    # Left out when unset, so that models stored without this setting keep their keys.
    epoch_steps: int | None = Field(default=None, ge=1, exclude_if=lambda steps: steps is None)
    """The most steps in an epoch. By default an epoch covers the training set."""
    batch: int = Field(default=64, ge=2, le=8192)
    """Number of images in each training step."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """Which optimiser trains the model: AdamW, or SGD with Nesterov momentum 0.9."""
    lr: float = Field(default=0.002, gt=0, le=10)
    """The peak learning rate. It rises linearly for the first quarter of the steps, and then follows a cosine to 0."""
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    """Weight decay of the optimiser."""
    crop: int = Field(default=0, ge=0, le=64)
    """The largest random shift of a training image, in pixels."""
    flip: bool = False
    """Whether to mirror a random half of the training images from left to right."""
    pgd_radius: float = Field(default=2 / 255, gt=0, le=1)
    """The L-infinity radius of PGD training, for pixels in [0, 1]. Every model's `acc_pgd` is measured at it too."""
    pgd_steps: int = Field(default=2, ge=1, le=100)
    """Number of PGD steps that make each adversarial example in PGD training."""
    tuning: float = Field(default=0.5, gt=0, le=1)
    """The share of the epochs, and of the learning rate, that an attack gets if it fine-tunes its clean control."""

    def steps_per_epoch(self, images: int) -> int:
        """Set by the clean images alone, so that poisoned models and controls take the same number of steps."""
        return max(1, min(images // self.batch, self.epoch_steps or images))

    def passes(self, images: int) -> int:
        """The cost of training, in images sent forwards and backwards."""
        seen = self.epochs * self.steps_per_epoch(images) * self.batch
        return seen * (1 + (self.pgd_steps * 2 // 3 + 1 if self.training == "pgd" else 0))

    def fine_tuning(self) -> Self:
        return self.model_copy(update={"epochs": max(1, round(self.epochs * self.tuning)), "lr": self.lr * self.tuning})

    def learning_rates(self, steps: int) -> Tensor:
        progress = (torch.arange(steps) + 0.5) / steps
        decay = (1 + torch.cos(torch.pi * (progress - WARM_UP_SHARE) / (1 - WARM_UP_SHARE))) / 2
        return self.lr * torch.where(progress < WARM_UP_SHARE, progress / WARM_UP_SHARE, decay)
