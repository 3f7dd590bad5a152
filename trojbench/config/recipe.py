"""How a model is trained."""

from typing import Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from trojbench.api.attack import TrainingMode
from trojbench.api.method import Settings

WARM_UP_SHARE = 0.25


class Recipe(Settings):
    training: TrainingMode = "standard"
    epochs: int = Field(default=10, ge=1, le=10_000)
    # Left out when unset, so that models stored without this setting keep their keys.
    epoch_steps: int | None = Field(default=None, ge=1, exclude_if=lambda steps: steps is None)
    """The most steps in an epoch. By default an epoch covers the training set."""
    batch: int = Field(default=64, ge=2, le=8192)
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """SGD has Nesterov momentum 0.9."""
    lr: float = Field(default=0.002, gt=0, le=10)
    """The peak of the schedule: a linear rise over the first quarter of the steps, then a cosine decay."""
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    crop: int = Field(default=0, ge=0, le=64)
    """The largest random shift, in pixels."""
    flip: bool = False
    pgd_radius: float = Field(default=2 / 255, gt=0, le=1)
    """L-infinity, in pixel units. Every model's `acc_pgd` is measured at this radius too."""
    pgd_steps: int = Field(default=2, ge=1, le=100)
    tuning: float = Field(default=0.5, gt=0, le=1)
    """For attacks that fine-tune their control: that takes this share of the epochs and of the learning rate."""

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
