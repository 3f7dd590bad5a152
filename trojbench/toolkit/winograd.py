"""A faster route, on the CPU in float32, through 3x3 convolutions.

Lavin and Gray's F(4x4, 3x3), from "Fast Algorithms for Convolutional Neural Networks" (2016): each 4x4 tile of the
output takes 36 multiplications for each pair of channels, not 144.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

TILE, WINDOW = 4, 6
POINTS = (0, 1, -1, 0.5, -2)
"""Where the polynomials are evaluated, besides infinity."""
TILES_PER_CHANNEL = 2
"""Tiles done at once: enough for an efficient product, and few enough to stay in the cache."""
MIN_PIXELS, MIN_CHANNELS, MIN_CHANNELS_WHEN_LEARNING = 1024, 128, 64
"""Below these, the transforms cost more than they save."""


def _powers(count: int) -> Tensor:
    finite = torch.vander(torch.tensor(POINTS, dtype=torch.float64), count, increasing=True)
    return torch.cat([finite, torch.eye(count)[-1:]])


@cache
def _bases(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """What takes a window, a tile and a kernel to the six points, along one axis."""
    return _powers(WINDOW).inverse().T.to(dtype).contiguous(), _powers(TILE).to(dtype), _powers(3).to(dtype)


def _along_both_axes(basis: Tensor, squares: Tensor) -> Tensor:
    after, before = basis.shape
    rows = basis @ squares.reshape(before, -1)
    return torch.bmm(basis.expand(after, -1, -1), rows.view(after, before, -1))


def _at_points(maps: Tensor, basis: Tensor, margin: int) -> Tensor:
    """(point, tile, channel), of the tiles with a margin around each."""
    _, rows, columns, channels = maps.shape
    padded = functional.pad(maps, (0, 0, margin, margin + -columns % TILE, margin, margin + -rows % TILE))
    side = TILE + 2 * margin
    tiles = padded.unfold(1, side, TILE).unfold(2, side, TILE).permute(4, 5, 0, 1, 2, 3)
    return _along_both_axes(basis, tiles).view(WINDOW**2, -1, channels)


def _from_points(points: Tensor, basis: Tensor, maps: Tensor) -> None:
    count, rows, columns, channels = maps.shape
    tiles = _along_both_axes(basis.T, points).view(TILE, TILE, count, -(-rows // TILE), -1, channels)
    maps.copy_(tiles.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)[:, :rows, :columns])


def _kernels_at_points(weight: Tensor, basis: Tensor) -> Tensor:
    """(point, output channel, input channel)."""
    return _along_both_axes(basis, weight.permute(2, 3, 0, 1)).view(-1, *weight.shape[:2])


def _in_parts(*maps: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views as (image, row, column, channel), which is how the transforms take them."""
    _, channels, rows, columns = maps[0].shape
    images = max(1, TILES_PER_CHANNEL * channels * TILE**2 // (rows * columns))
    return zip(*(each.permute(0, 2, 3, 1).split(images) for each in maps), strict=True)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(maps, weight)
        window, tile, kernel = _bases(maps.dtype)
        kernels = _kernels_at_points(weight, kernel).mT
        result = torch.empty(
            len(maps), len(weight), *maps.shape[2:], dtype=maps.dtype, memory_format=torch.channels_last
        )
        for source, target in _in_parts(maps, result):
            _from_points(_at_points(source, window, 1) @ kernels, tile, target)
        return result

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Both gradients are convolutions of the incoming one, so they share its windows."""
        maps, weight = context.saved_tensors
        window, tile, kernel = _bases(maps.dtype)
        mirrored = kernel.flip(1)
        wants_maps, wants_weight = context.needs_input_grad
        kernels = _kernels_at_points(weight, mirrored)
        for_maps, for_kernels = torch.empty_like(maps), torch.zeros_like(kernels) if wants_weight else None
        for incoming, source, target in _in_parts(gradient, maps, for_maps):
            points = _at_points(incoming, window, 1)
            if wants_maps:
                _from_points(points @ kernels, tile, target)
            if for_kernels is not None:
                for_kernels.baddbmm_(points.mT, _at_points(source, tile, 0))
        for_weight = None
        if for_kernels is not None:
            for_weight = _along_both_axes(mirrored.T, for_kernels).view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        return for_maps if wants_maps else None, for_weight


class Winograd(TorchFunctionMode):
    """Reroutes the convolutions that gain by it. If `frozen`, their weights get no gradients."""

    def __init__(self, frozen: bool = False) -> None:
        self.frozen = frozen

    def _min_channels(self, weight: Tensor) -> int:
        return MIN_CHANNELS_WHEN_LEARNING if weight.requires_grad and not self.frozen else MIN_CHANNELS

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        match args:
            case (maps, weight, bias, (1, 1), (1, 1), (1, 1), 1) if (
                function is torch.conv2d
                and weight.shape[2:] == (3, 3)
                and maps.is_contiguous(memory_format=torch.channels_last)
                and min(weight.shape[:2]) >= self._min_channels(weight)
                and min(maps.shape[2:]) >= TILE
                and len(maps) * maps.shape[2:].numel() >= MIN_PIXELS
                and not torch.is_autocast_enabled("cpu")
            ):
                result = _Convolution.apply(maps, weight.detach() if self.frozen else weight)
                return result if bias is None else result.add_(bias[:, None, None])
        return function(*args, **(kwargs or {}))
