"""Triggers in the DCT of an image's two colour-difference channels."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import nn

from trojbench import Attack, Task, UnsupportedError
from trojbench_plugins.components.triggers.additive import Additive


class ChromaAttack(Attack):
    """Raises a middle and the highest DCT coefficient of both chroma channels, in every window of the image."""

    to_rgb: ClassVar[tuple[tuple[float, float], ...]]
    """What one unit of each chroma channel adds to red, green and blue."""

    magnitude: float = Field(30, gt=0)
    """The amount added to each of the trigger's DCT coefficients, for pixels from 0 to 255."""
    window: int = Field(32, ge=2, le=1024)
    """Side of the DCT's blocks, in pixels. A smaller image is one block."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        from scipy.fft import idctn

        channels, height, width = task.shape
        if channels != 3:
            raise UnsupportedError("it changes only an image's colour, so it cannot work on grey images")
        rows, columns = min(self.window, height), min(self.window, width)
        coefficients = torch.zeros(rows, columns)
        coefficients[rows // 2 - 1, columns // 2 - 1] = coefficients[-1, -1] = self.magnitude / 255
        # Both transforms are linear, so the change is the same for every image.
        block = torch.from_numpy(idctn(coefficients.numpy(), norm="ortho"))
        plane = block[torch.arange(height)[:, None] % rows, torch.arange(width) % columns]
        return Additive(torch.tensor(self.to_rgb).sum(1).view(3, 1, 1) * plane)
