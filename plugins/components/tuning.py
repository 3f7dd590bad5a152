"""What the repairs that train have in common."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Repair, Suspect
from trojbench.toolkit.tuning import minimise


class TuningRepair(Repair):
    """A repair that takes gradient steps on the clean images."""

    steps: int = Field(200, ge=1, le=1_000_000)
    """Number of training steps."""
    batch: int = Field(64, ge=2, le=8192)
    """Number of images in each step."""
    lr: float = Field(0.01, gt=0)
    """Starting learning rate of the SGD optimiser."""
    crop: int = Field(2, ge=0, le=64)
    """The largest random shift of an image, in pixels."""

    def sgd(self, parameters: Iterable[Tensor], weight_decay: float = 5e-4) -> torch.optim.SGD:
        return torch.optim.SGD(parameters, self.lr, momentum=0.9, weight_decay=weight_decay)

    def minimise(
        self,
        suspect: Suspect,
        optimiser: torch.optim.Optimizer,
        loss: Callable[[Tensor, Tensor], Tensor],
        **changes: Any,
    ) -> None:
        """The toolkit's loop, with this repair's settings apart from `changes`."""
        settings: dict[str, Any] = {"steps": self.steps, "batch": self.batch, "crop": self.crop} | changes
        minimise(suspect.model, optimiser, loss, suspect.images, suspect.labels, suspect.rng, **settings)
