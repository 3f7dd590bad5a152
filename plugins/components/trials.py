"""Trying what a group of training images shares on other images, and taking it away from its own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trojbench import Suspect, TrainingSet
from trojbench.toolkit.pixels import batches, outputs

GLANCE, TRIAL = 24, 96
"""The most images in a first look, and in a full trial."""
MOST_CONTRAST = 2
"""The factor by which a transplant may raise a pixel's spread. Some pixels hardly vary in the hosts."""


class Look(NamedTuple):
    """Each pixel's mean and standard deviation over some images."""

    mean: Tensor
    spread: Tensor

    @property
    def variance(self) -> float:
        return float(self.spread.square().mean())


class Trials:
    """Edits images, and sees whether the model gives them one label."""

    def __init__(self, suspect: Suspect, data: TrainingSet, label: int) -> None:
        self.suspect, self.data, self.label = suspect, data, label
        others = (self.data.labels != self.label).nonzero().flatten()
        others = others[torch.randperm(len(others), generator=self.suspect.rng)]
        self.strangers = others[:TRIAL]
        self.others = self.look(others[: 10 * TRIAL])
        self.hosts = self.strangers[~self._hits(self.strangers)]

    def look(self, rows: Tensor) -> Look:
        sums = torch.zeros(2, *self.data.images.shape[1:], device=self.data.device)
        for batch in batches(self.data.images, self.data.device, rows):
            sums += torch.stack([batch.sum(0), batch.square().sum(0)])
        mean, squares = sums / len(rows)
        return Look(mean, (squares - mean.square()).clamp(min=0).sqrt())

    def variety(self, rows: Tensor) -> float:
        """How unlike its nearest neighbour among these an image usually is. As many of other classes have 1."""
        count = min(len(rows), len(self.strangers))
        own, usual = (_nearest(self.data.take(each[:count])[0]) for each in (rows, self.strangers))
        return float(own / usual.clamp(min=1e-12))

    def mark(self, group: Look, rest: Look) -> Tensor:
        """The difference of the mean images, less what only makes the class's or the average image stronger."""
        difference, usual = (group.mean - rest.mean).flatten(), torch.stack([rest.mean, self.others.mean]).flatten(1).T
        usual = usual - usual.mean(0)
        return (difference - usual @ (usual.pinverse(1e-4) @ difference)).view_as(rest.mean)

    def apart(self, group: Look, rest: Look) -> Look:
        """The group's look, less as much of the class's look as it has."""
        own, usual = group.mean - self.others.mean, rest.mean - self.others.mean
        return group._replace(mean=group.mean - usual * (own * usual).sum() / usual.square().sum().clamp(min=1e-12))

    def transplanted(self, look: Look, count: int, strength: float = 1) -> float:
        """The share of other classes' images that are won over once each pixel has this look's mean and spread.

        That reproduces a patch, a blend or an added pattern alike.
        """
        contrast = (look.spread / self.others.spread.clamp(min=1e-3)).clamp(max=MOST_CONTRAST)

        def edit(images: Tensor) -> Tensor:
            return images.lerp(look.mean + contrast * (images - self.others.mean), strength)

        return self.kept(self.hosts[:count], edit) if len(self.hosts) else 0.0

    def kept(self, rows: Tensor, edit: Callable[[Tensor], Tensor] = lambda images: images) -> float:
        """The share of these images that get the label."""
        return float(self._hits(rows[:TRIAL], edit).double().mean())

    def _hits(self, rows: Tensor, edit: Callable[[Tensor], Tensor] = lambda images: images) -> Tensor:
        logits = outputs(lambda x: self.suspect.model(edit(x).clamp(0, 1)), self.data.images, self.data.device, rows)
        return logits.argmax(1) == self.label


def _nearest(images: Tensor) -> Tensor:
    """The median cosine distance, after removing each image's colour and what all share, such as a trigger."""
    own = images - images.mean(0)
    own = functional.normalize((own - own.mean((2, 3), keepdim=True)).flatten(1))
    return 1 - (own @ own.T).fill_diagonal_(-1).amax(1).median()
