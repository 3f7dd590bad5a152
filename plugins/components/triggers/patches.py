"""Triggers that overwrite a part of the image."""

from typing import Literal, get_args

import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Attack, Task, UnsupportedError

Corner = Literal["top-left", "top-right", "bottom-left", "bottom-right"]


class Overlay(nn.Module):
    """(1 - mask) x + mask pattern."""

    mask: Tensor
    pattern: Tensor

    def __init__(self, mask: Tensor, pattern: Tensor) -> None:
        super().__init__()
        self.register_buffer("mask", mask)
        self.register_buffer("pattern", pattern)

    def forward(self, images: Tensor) -> Tensor:
        return torch.lerp(images, self.pattern, self.mask)


class LearntOverlay(nn.Module):
    """An overlay whose pattern is the sigmoid of a parameter."""

    mask: Tensor

    def __init__(self, mask: Tensor, logits: Tensor) -> None:
        super().__init__()
        self.register_buffer("mask", mask)
        self.logits = nn.Parameter(logits)

    def forward(self, images: Tensor) -> Tensor:
        return torch.lerp(images, self.logits.sigmoid(), self.mask)


class PatchAttack(Attack):
    """An attack whose trigger lies in a small rectangle."""

    height: int = Field(3, ge=1)
    """Height of the patch, in pixels."""
    width: int = Field(3, ge=1)
    """Width of the patch, in pixels."""
    position: Literal["random-corner", "random", Corner] = "random-corner"
    """Where the patch lies. A random corner or place is drawn once for each model."""
    margin: int = Field(1, ge=0)
    """Distance in pixels between a corner patch and the image's border, as far as there is room."""

    def window(self, task: Task, rng: torch.Generator) -> tuple[slice, slice]:
        _, height, width = task.shape
        spare_rows, spare_columns = height - self.height, width - self.width
        if min(spare_rows, spare_columns) < 0:
            raise UnsupportedError(f"a {self.height}x{self.width} patch does not fit in {height}x{width} images")
        if self.position == "random":
            top, left = (int(torch.randint(spare + 1, (), generator=rng)) for spare in (spare_rows, spare_columns))
        else:
            drawn = get_args(Corner)[int(torch.randint(4, (), generator=rng))]
            corner = drawn if self.position == "random-corner" else self.position
            top, left = min(self.margin, spare_rows), min(self.margin, spare_columns)
            top = top if "top" in corner else spare_rows - top
            left = left if "left" in corner else spare_columns - left
        return slice(top, top + self.height), slice(left, left + self.width)


class LearntPatchAttack(PatchAttack):
    """An attack that optimises its patch, from a random start."""

    lr: float = Field(0.1, gt=0)
    """Learning rate of the Adam optimiser on the patch."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        mask = torch.zeros(task.shape[1:])
        mask[self.window(task, rng)] = 1
        return LearntOverlay(mask, torch.randn(task.shape, generator=rng))
