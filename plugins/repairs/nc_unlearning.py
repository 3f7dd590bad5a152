"""Neural Cleanse's repair."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Suspect
from trojbench_plugins.components.tuning import TuningRepair
from trojbench_plugins.detectors.nc import NeuralCleanse


class TriggerUnlearning(TuningRepair):
    """Recovers a trigger with Neural Cleanse, and fine-tunes with it on images that keep their labels."""

    title = "NC Unlearning, the repair of Neural Cleanse"
    citation = NeuralCleanse.citation
    builds_on = (NeuralCleanse,)

    steps: int = Field(100, ge=1, le=1_000_000)
    """Number of training steps."""
    search_steps: int = Field(160, ge=1, le=100_000)
    """Number of optimisation steps for each class in Neural Cleanse's search for the trigger."""
    share: float = Field(0.2, gt=0, le=1)
    """The share of a batch that wears the trigger."""

    def check(self, suspect: Suspect) -> None:
        NeuralCleanse().check(suspect)

    def repair(self, suspect: Suspect) -> nn.Module:
        model, trigger = suspect.model, NeuralCleanse(steps=self.search_steps).scan(suspect).trigger
        if trigger is None:
            return model

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            worn, plain = images.tensor_split([math.ceil(self.share * len(images))])
            return functional.cross_entropy(model(torch.cat([trigger(worn), plain])), labels)

        self.minimise(suspect, self.sgd(model.train().parameters()), loss)
        return model
