"""Families of triggers to search in. A tensor of `values` holds one trigger in each row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor


class Family(ABC):
    @abstractmethod
    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        """The first values of `count` triggers for C x H x W images, on the CPU."""

    @abstractmethod
    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        """Put each trigger on its own batch. The images are triggers x batch x C x H x W."""


@dataclass(frozen=True)
class Trigger:
    """One member of a family, as a function from images to images."""

    family: Family
    values: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        return self.family.apply(self.values[None], images[None])[0]


class Masked(Family):
    """A pattern that replaces the image wherever a soft mask is on."""

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        values = 0.1 * torch.randn(count, 1 + shape[0], *shape[1:], generator=rng)
        values[:, 0] -= 2
        return values

    def mask(self, values: Tensor) -> Tensor:
        return values[:, :1].sigmoid()

    def pattern(self, values: Tensor) -> Tensor:
        return values[:, 1:].sigmoid()

    def size(self, values: Tensor) -> Tensor:
        """In pixels."""
        return self.mask(values).sum((1, 2, 3))

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        mask = self.mask(values)
        return torch.addcmul((mask * self.pattern(values))[:, None], images, (1 - mask)[:, None])


class Additive(Family):
    """The values themselves, added to the image."""

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        return torch.zeros(count, *shape)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        return (images + values[:, None]).clamp(0, 1)


@dataclass(frozen=True)
class Sparse(Masked):
    """A masked pattern that covers at most a set share of the image."""

    share: float

    def mask(self, values: Tensor) -> Tensor:
        weights = values[:, :1].flatten(2).softmax(2).view_as(values[:, :1])
        return (self.share * values[0, 0].numel() * weights).tanh()
