"""One plugin of each kind. Copy this folder to start your own."""

from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Attack, Dataset, Defense, Evidence, Splits, Suspect, Task


class Border(nn.Module):
    def __init__(self, inside: Tensor, colour: Tensor) -> None:
        super().__init__()
        self.register_buffer("inside", inside)
        self.register_buffer("colour", colour)

    def forward(self, images: Tensor) -> Tensor:
        return torch.where(self.inside, images, self.colour)


class Frame(Attack):
    """Paints the border in one bright colour."""

    thickness: int = Field(1, ge=1)
    """In pixels."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        inside = torch.zeros(task.shape[1:], dtype=torch.bool)
        inside[self.thickness : -self.thickness, self.thickness : -self.thickness] = True
        return Border(inside, 0.5 + torch.rand(task.shape[0], 1, 1, generator=rng) / 2)


class MeanLogit(Defense):
    """Suspects the class that clean images already lean towards."""

    def scan(self, suspect: Suspect) -> Evidence:
        return Evidence(class_scores=suspect.model(suspect.images).mean(0))


class Digits(Dataset):
    """scikit-learn's handwritten digits, enlarged to 16x16."""

    citation = "Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI"

    def load(self, data_dir: Path) -> Splits:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = (digits.images * 255 / 16).astype(np.uint8).repeat(2, 1).repeat(2, 2)[:, None]
        labels = digits.target
        return Splits(images[:1200], labels[:1200], images[1200:], labels[1200:], list("0123456789"))
