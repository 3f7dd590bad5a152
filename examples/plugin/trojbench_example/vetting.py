from pydantic import Field
from torch import nn

from trojbench import RobustTraining, Trainer
from trojbench.toolkit.pixels import outputs
from trojbench.toolkit.tuning import fine_tune


class Vetting(RobustTraining):
    """Learns from the clean images first, then from the training images whose labels it agrees with."""

    title = "Vetting"

    steps: int = Field(200, ge=1)
    """Number of training steps on the clean images."""

    def train(self, trainer: Trainer) -> nn.Module:
        model, data = trainer.model, trainer.training_set
        fine_tune(model, trainer.clean_images, trainer.clean_labels, trainer.rng, steps=self.steps, lr=0.02)
        agreed = outputs(model, data.images, data.device).argmax(1) == data.labels
        trainer.fit(rows=agreed.nonzero().flatten())
        return model
