"""Proactive Defensive Backdoor."""

import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import RobustTraining, Trainer
from trojbench.toolkit.pixels import outputs

DIMMED = 0.2
"""The share of the defensive images that are made darker, by up to a half."""


class DefensiveBackdoor(RobustTraining):
    """Trains in a stronger backdoor of its own, which sends each class to the next, and sets it off on every input."""

    title = "PDB, the proactive defensive backdoor"
    citation = "Wei, Zha and Wu, Mitigating Backdoor Attack by Injecting Proactive Defensive Backdoor, NeurIPS 2024"

    side: float = Field(7 / 32, gt=0, le=1)
    """Side of the defensive patch in the top left corner, as a share of the image's side."""
    brightness: float = 2.0
    """The pixel value of the defensive patch. Above 1, no real picture can contain the patch."""
    share: float = Field(0.5, gt=0, le=10)
    """Number of clean images with the defensive patch that join a batch, as a share of the batch's size."""

    def train(self, trainer: Trainer) -> nn.Module:
        defended = Defended(trainer.model, self.side, self.brightness)
        classes = outputs(trainer.model, trainer.clean_images[:2]).shape[1]

        def edit(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            count = max(1, round(self.share * len(images)))
            rows = torch.randint(len(trainer.clean_labels), (count,), generator=trainer.rng)
            lots, strengths = torch.rand(2, count, 1, 1, 1, generator=trainer.rng).to(images)
            stamped = defended.stamp(trainer.clean_images[rows]) * (1 - (lots < DIMMED) * strengths / 2)
            return torch.cat([images, stamped]), torch.cat([labels, (trainer.clean_labels[rows] + 1) % classes])

        trainer.fit(edit=edit)
        return defended


class Defended(nn.Module):
    """Stamps each input, and shifts the answer back."""

    def __init__(self, model: nn.Module, side: float, brightness: float) -> None:
        super().__init__()
        self.model, self.side, self.brightness = model, side, brightness

    def stamp(self, images: Tensor) -> Tensor:
        height, width = (max(1, round(self.side * length)) for length in images.shape[2:])
        stamped = images.clone()
        stamped[..., :height, :width] = self.brightness
        return stamped

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.stamp(images)).roll(-1, 1)
