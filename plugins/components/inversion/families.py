"""Families of triggers to search in. A tensor of `values` holds one trigger in each row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

GRID = 32
"""Cells along a side. With more freedom, a trigger draws some class's natural texture, which looks like a backdoor."""


class Family(ABC):
    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        """For descent: the first values of `count` triggers for C x H x W images, on the CPU."""
        return torch.zeros(count, *shape)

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


MASKED = Masked()


class Additive(Family):
    """The values themselves, added to the image."""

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
class Stripes(Family):
    """An added grey sinusoid. Its values are the cycles down the image, those across it, and the phase."""

    rms: float

    def every_one(self) -> Tensor:
        """Horizontal and vertical ones, as fine as the grid allows, in four phases."""
        cycles = torch.arange(0, GRID / 2 + 0.5, 0.5)
        directions = torch.cat([F.pad(cycles[:, None], (0, 1)), F.pad(cycles[1:, None], (1, 0))])
        phases = (torch.arange(4) + 0.5) * torch.pi / 2
        return torch.cat([directions.repeat_interleave(4, 0), phases.repeat(len(directions))[:, None]], 1)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        rows, columns = (torch.arange(side, device=images.device) / side for side in images.shape[-2:])
        down, across, phase = values.view(-1, 3, 1, 1, 1).unbind(1)
        return Faint(self.rms).apply((2 * torch.pi * (down * rows[:, None] + across * columns) + phase).sin(), images)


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
        dx, dy = rescaled(interpolated(values, images.shape[-2:]), self.pixels).unbind(1)
        grid = torch.stack([across + 2 * dx / width, down[:, None] + 2 * dy / height], dim=3)
        return F.grid_sample(images.flatten(1, 2), grid, padding_mode="border", align_corners=True).view(images.shape)


class Patch(Masked):
    """A pattern in a fixed square. The first channel of the values is the square, which gets no gradient."""

    SIDE = 5 / GRID

    def mask(self, values: Tensor) -> Tensor:
        return values[:, :1].detach()

    @staticmethod
    def plain(values: Tensor, rng: torch.Generator) -> Tensor:
        """Values for one trigger in the same square as this one, nearly black or nearly white."""
        level = 2.0 if torch.rand((), generator=rng) < 0.5 else -2.0
        return torch.cat([values[:1], torch.full_like(values[1:], level)])[None]

    def over(self, importance: Tensor, pattern: Tensor) -> Tensor:
        """Values for the squares that hold the most of each N x 1 x H x W map, with these logits of a pattern."""
        sides = [max(min(3, length), round(self.SIDE * length)) for length in importance.shape[2:]]
        totals = F.avg_pool2d(importance, sides, 1)
        corners = F.one_hot(totals.flatten(1).argmax(1), totals[0].numel()).view_as(totals).to(importance)
        return torch.cat([F.conv_transpose2d(corners, corners.new_ones(1, 1, *sides)), pattern], 1)


@dataclass(frozen=True)
class Blend(Faint):
    """A key image blended in: grey, plus a pattern of the frequencies and colours in which clean images vary least."""

    opacity: float
    colours: Tensor
    """The principal axes of the images' colours, as columns."""
    passed: Tensor
    """How much of each frequency it keeps, for each axis."""

    @classmethod
    def of(cls, images: Tensor, opacity: float, rms: float, share: float) -> Blend:
        """`share` of the spectrum is kept."""
        images = on_grid(images)
        deviations = images - images.mean(0)
        channels = deviations.transpose(0, 1).flatten(1)
        colours = torch.linalg.eigh(channels @ channels.T).eigenvectors
        power = cls._spectrum(deviations, colours).abs().square().mean(0)
        return cls(rms, opacity, colours, 1 / (1 + (power / power.quantile(share).clamp(min=1e-6)) ** 2))

    def faded(self, share: float) -> Blend:
        return replace(self, opacity=share * self.opacity, rms=share * self.rms)

    @staticmethod
    def _spectrum(images: Tensor, colours: Tensor) -> Tensor:
        return torch.fft.rfft2(torch.einsum("cd,nchw->ndhw", colours, images))

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        return Coarse(Faint(self.rms)).start(count, shape, rng)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        filtered = torch.fft.irfft2(self._spectrum(values, self.colours) * self.passed, values.shape[2:])
        pattern = torch.einsum("cd,ndhw->nchw", self.colours, filtered)
        return Coarse(Faint(self.rms)).apply(pattern, images + self.opacity * (0.5 - images))


@dataclass(frozen=True)
class Coarse(Family):
    """A family of full-size values, held constant within the cells of a grid."""

    family: Family
    cells: int = GRID
    """At most, along each side."""

    def start(self, count: int, shape: torch.Size, rng: torch.Generator) -> Tensor:
        return self.family.start(count, torch.Size([shape[0], *(min(self.cells, side) for side in shape[1:])]), rng)

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        return self.family.apply(F.interpolate(values, images.shape[-2:]), images)


@dataclass(frozen=True)
class Smooth(Coarse):
    """Interpolated between the cells, whose edges a search would otherwise use as a texture."""

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        return self.family.apply(interpolated(values, images.shape[-2:]), images)


@dataclass(frozen=True)
class Veil(Faint):
    """A picture laid over the image, as a reflection in glass is. `rms` is that picture's contrast."""

    opacity: float

    def apply(self, values: Tensor, images: Tensor) -> Tensor:
        return images.lerp(0.5 + rescaled(values, self.rms)[:, None], self.opacity).clamp(0, 1)


def interpolated(values: Tensor, size: torch.Size) -> Tensor:
    """Bilinear, by two matrices, since the gradient of `F.interpolate` is not deterministic on a GPU."""

    def weights(length: int, knots: int) -> Tensor:
        positions, places = (torch.linspace(-1, 1, count, device=values.device) for count in (length, knots))
        return (1 - (positions[:, None] - places).abs() * (knots - 1) / 2).clamp(min=0)

    return weights(size[0], values.shape[-2]) @ values @ weights(size[1], values.shape[-1]).T


def on_grid(images: Tensor) -> Tensor:
    """Large images, averaged over each cell."""
    return F.adaptive_avg_pool2d(images, (min(GRID, images.shape[2]), min(GRID, images.shape[3])))


def rescaled(values: Tensor, rms: float) -> Tensor:
    """Each row, scaled to this root mean square."""
    return values * rms * (values.square().mean(tuple(range(1, values.ndim)), keepdim=True) + 1e-12).rsqrt()
