"""What Adaptive-Blend and Adaptive-Patch share."""

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Attack, Task
from trojbench.api.attack import RateBase


class AdaptiveAttack(Attack):
    """Trains on a weaker trigger than it tests with, and leaves some stamped images of any class their own label."""

    rate: float | None = Field(0.003, gt=0, le=1)
    """The share of the images in `base` to poison."""
    base: RateBase | None = "set"
    """What `rate` is a share of: the source class, the target class or the whole training set."""

    def can_cover(self, task: Task, labels: Tensor) -> Tensor:
        return torch.ones_like(labels, dtype=torch.bool)
