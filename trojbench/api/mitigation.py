"""The defenses that repair a model, filter its inputs or its training set, or train it robustly."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from trojbench.api.defense import BaseDefense, Suspect
from trojbench.api.pixels import to_floats

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's logits and labels to one number."""
Edit = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a batch's images and labels to those that are trained on. The recipe's shifts and flips come after it."""


@dataclass(frozen=True)
class TrainingSet:
    """Images that may be poisoned, in random order. Nothing here tells which are."""

    images: Tensor
    """The images, as uint8 N x C x H x W on the CPU. They may lie on disk, so read them in parts, through `take`."""
    labels: Tensor
    """The label of each image, which the attacker may have changed."""
    device: torch.device
    """The model's device, to which `take` moves the images."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Float images and their labels, on the model's device."""
        return to_floats(self.images[rows].to(self.device)), self.labels[rows].to(self.device)


@dataclass(frozen=True)
class Trainer(ABC):
    """Trains one model by the recipe that the undefended model had."""

    model: nn.Module
    """The model to train, at first untrained or a copy of its parent. It is in eval mode between calls of `fit`."""
    training_set: TrainingSet
    """The images to train on, which may be poisoned."""
    rng: torch.Generator
    """The CPU generator to draw all randomness from."""
    clean_images: Tensor
    """The few clean images that every defense is given, as floats on the model's device."""
    clean_labels: Tensor
    """The true labels of the clean images."""

    @abstractmethod
    def fit(
        self, rows: Tensor | None = None, loss: Loss | None = None, share: float = 1, edit: Edit | None = None
    ) -> None:
        """Train `model` on these indices of the training set, for this share of the recipe's epochs."""


class Repair(BaseDefense):
    """Removes any backdoor from a trained model."""

    @abstractmethod
    def repair(self, suspect: Suspect) -> nn.Module:
        """The repaired model. Here `suspect.model` is a trainable copy, which may be changed and returned."""


class InputFilter(BaseDefense):
    """Tells which of a model's inputs carry a trigger."""

    @abstractmethod
    def score(self, suspect: Suspect, images: Tensor) -> Tensor:
        """One score for each image, higher for a more suspicious one. The images are on the model's device."""

    def prepare(self, suspect: Suspect) -> nn.Module:
        """A module from images to their scores. It is made once and given every batch. By default it calls `score`.

        Override it for work that needs only the clean images, and let `score` return `self.prepare(suspect)(images)`.
        Keep tensors in buffers and networks in submodules, so that the module can be moved to another device.
        If it runs the unchanged model anyway, a method `logits_and_scores(images)` saves `guard` a forward pass.
        """
        return _Scoring(self, suspect)


class _Scoring(nn.Module):
    def __init__(self, defense: InputFilter, suspect: Suspect) -> None:
        super().__init__()
        self.defense, self.suspect, self.model = defense, suspect, suspect.model
        self.images, self.labels = nn.Buffer(suspect.images), nn.Buffer(suspect.labels)

    def forward(self, images: Tensor) -> Tensor:
        return self.defense.score(replace(self.suspect, images=self.images, labels=self.labels), images)


class DataFilter(BaseDefense):
    """Tells which images of a training set are poisoned."""

    @abstractmethod
    def score(self, suspect: Suspect, training_set: TrainingSet) -> Tensor:
        """One score for each image, higher for a more suspicious one. `suspect.model` was trained on the set."""

    def flag(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Which images to drop. Without this method, clean images are hidden in the set to give a threshold."""
        raise NotImplementedError


class RobustTraining(BaseDefense):
    """Trains a model without a backdoor on a training set that may be poisoned."""

    @abstractmethod
    def train(self, trainer: Trainer) -> nn.Module:
        """The trained model, which is usually `trainer.model`."""
