"""Families of triggers to search in. A tensor of `values` holds one trigger in each row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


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
        # Halved, so that the mask moves more slowly than the pattern and does not settle on the first useful pixels.
        weights = (values[:, :1] / 2).flatten(2).softmax(2).view_as(values[:, :1])
        return (self.share * values[0, 0].numel() * weights).tanh()


@dataclass(frozen=True)
class Faint(Family):
    """Any added pattern of a set root mean square."""

    rms: float

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        return 0.3 * torch.randn(count, *shape, generator=rng)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        return Additive().apply(rescaled(values, self.rms), images)


@dataclass(frozen=True)
class Stripes(Faint):
    """An added grey pattern that is the sum of one value for each row and one for each column."""

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        return super().start(count, torch.Size([1, shape[1] + shape[2]]), rng)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        rows, columns = values.split(list(images.shape[-2:]), dim=2)
        return super().apply(rows[..., :, None] + columns[..., None, :], images)


@dataclass(frozen=True)
class Warp(Family):
    """A smooth displacement, of a set root mean square in pixels."""

    pixels: float
    knots: int = 4

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        return torch.randn(count, 2, self.knots, self.knots, generator=rng)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        down, across = (torch.linspace(-1, 1, length, device=images.device) for length in (height, width))
        dx, dy = rescaled(self._weights(down) @ values @ self._weights(across).T, self.pixels).unbind(1)
        grid = torch.stack([across + 2 * dx / width, down[:, None] + 2 * dy / height], dim=3)
        return F.grid_sample(images.flatten(1, 2), grid, padding_mode="border", align_corners=True).view(images.shape)

    def _weights(self, positions: Tensor) -> Tensor:
        # Linear interpolation as a matrix, since the gradient of `F.interpolate` is not deterministic on a GPU.
        knots = torch.linspace(-1, 1, self.knots, device=positions.device)
        return (1 - (positions[:, None] - knots).abs() * (self.knots - 1) / 2).clamp(min=0)


@dataclass(frozen=True)
class Tint(Family):
    """An affine change of colour, with coefficients of a set root mean square."""

    rms: float

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        return 0.3 * torch.randn(count, shape[0], shape[0] + 1, generator=rng)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        colours = F.pad(images.flatten(3) - 0.5, (0, 0, 0, 1), value=0.25)
        return (images + (rescaled(values, self.rms)[:, None] @ colours).view(images.shape)).clamp(0, 1)


@dataclass(frozen=True)
class Coarse(Family):
    """A family of full-size values, held constant within the cells of a grid."""

    family: Family
    cells: int
    """At most, along each side."""

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        return self.family.start(count, torch.Size([shape[0], *(min(self.cells, side) for side in shape[1:])]), rng)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        return self.family.apply(F.interpolate(values, images.shape[-2:]), images)


def rescaled(values: Tensor, rms: float) -> Tensor:
    """Each row, scaled to this root mean square."""
    return values * rms * (values.square().mean(tuple(range(1, values.ndim)), keepdim=True) + 1e-12).rsqrt()
