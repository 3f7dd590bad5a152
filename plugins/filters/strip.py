"""STRIP."""

import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Suspect
from trojbench_plugins.components.input_filters import FastModel, PreparedFilter


class Strip(PreparedFilter):
    """Adds clean images to an input, one at a time, and suspects it if the model stays sure of its answers."""

    title = "STRIP, strong intentional perturbation"
    citation = "Gao, Xu, Wang, Chen, Ranasinghe and Nepal, STRIP, ACSAC 2019"

    overlays: int = Field(100, ge=1, le=100_000)
    """Number of clean images that are added to each input, one at a time."""
    weight: float = Field(1, gt=0, le=1)
    """Weight of the clean image that is added to an input. The sum is then clipped."""

    def prepare(self, suspect: Suspect) -> nn.Module:
        # A generator of its own, so that an image's score does not depend on earlier calls.
        drawn = torch.randperm(len(suspect.images), generator=suspect.rng.clone_state())[: self.overlays]
        return NegativeEntropy(FastModel(suspect), self.weight * suspect.images[drawn])


class NegativeEntropy(nn.Module):
    def __init__(self, model: nn.Module, overlays: Tensor) -> None:
        super().__init__()
        self.model, self.overlays = model, nn.Buffer(overlays)

    def forward(self, images: Tensor) -> Tensor:
        entropy = images.new_zeros(len(images))
        for overlay in self.overlays:
            logits = self.model((images + overlay).clamp_(0, 1))
            entropy += torch.special.entr(logits.double().softmax(1)).sum(1)
        return -entropy / len(self.overlays)
