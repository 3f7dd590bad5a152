from pydantic import Field
from torch import nn

from trojbench import Repair, Suspect
from trojbench.toolkit.tuning import fine_tune


class Tune(Repair):
    """Fine-tunes the model on shifted clean images, so that it forgets the backdoor."""

    title = "Tune"

    steps: int = Field(200, ge=1)
    """Number of training steps."""
    lr: float = Field(0.02, gt=0)
    """Starting learning rate of the SGD optimiser."""

    def repair(self, suspect: Suspect) -> nn.Module:
        model, images, labels = suspect.model, suspect.images, suspect.labels
        return fine_tune(model, images, labels, suspect.rng, steps=self.steps, lr=self.lr, crop=2)
