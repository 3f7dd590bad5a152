from typing import Literal

import torch
from PIL import Image, ImageDraw
from pydantic import Field
from torch import Tensor, nn

from trojbench import Task
from trojbench_plugins.components.triggers.patches import Overlay, PatchAttack


class BadNet(PatchAttack):
    """Stamps a small fixed patch on some training images and relabels them."""

    title = "BadNets"
    citation = "Gu, Dolan-Gavitt and Garg, BadNets, 2017"
    published = {"height": 3, "width": 3}

    shape: Literal["rectangle", "reverse-lambda", "polygon"] = "rectangle"
    """Outline of the patch. The reverse lambda is the one that `topo` was published with; the polygon is irregular."""
    fill: Literal["white", "checker", "noise", "colour"] = "white"
    """What the patch shows: white, a checkerboard, random pixels or one random bright colour."""
    sides: int = Field(5, ge=3, le=20)
    """Number of sides of the patch, if its shape is `polygon`."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        rows, columns = self.window(task, rng)
        mask, pattern = torch.zeros(task.shape[1:]), torch.zeros(task.shape)
        mask[rows, columns] = self._outline(rng)
        pattern[:, rows, columns] = self._paint(task.shape[0], rng)
        return Overlay(mask, pattern)

    def _outline(self, rng: torch.Generator) -> Tensor:
        canvas = Image.new("L", (self.width, self.height), self.shape == "rectangle")
        right, bottom = self.width - 1, self.height - 1
        if self.shape == "reverse-lambda":
            ImageDraw.Draw(canvas).line([(right, 0), (0, bottom)], 1)
            ImageDraw.Draw(canvas).line([(right // 2, bottom // 2), (right, bottom)], 1)
        elif self.shape == "polygon":
            angles = (
                2 * torch.pi * (torch.arange(self.sides) + 0.8 * torch.rand(self.sides, generator=rng)) / self.sides
            )
            corners = (1 + torch.stack([angles.cos(), angles.sin()], 1)) / 2 * torch.tensor([right, bottom])
            ImageDraw.Draw(canvas).polygon(corners.round().flatten().tolist(), 1, 1)
        return torch.tensor(list(canvas.tobytes())).view(self.height, self.width)

    def _paint(self, channels: int, rng: torch.Generator) -> Tensor:
        if self.fill == "checker":
            return (torch.arange(self.height)[:, None] + torch.arange(self.width) + 1) % 2
        if self.fill == "noise":
            return torch.randint(2, (channels, self.height, self.width), generator=rng)
        colour = torch.rand(channels, 1, 1, generator=rng) if self.fill == "colour" else torch.ones(1)
        return colour / colour.max()
