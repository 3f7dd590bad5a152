import torch
from pydantic import Field, FilePath
from torch import nn

from trojbench import Attack, Task
from trojbench.toolkit.pictures import Pictures
from trojbench_plugins.components.triggers.patches import Overlay


class Blend(Attack):
    """Blends a fixed key image into the whole picture."""

    title = "Blended, the targeted backdoor"
    citation = "Chen, Liu, Li, Lu and Song, Targeted Backdoor Attacks, 2017"
    published = {"opacity": 0.2}

    opacity: float = Field(0.2, gt=0, le=1)
    """The key image's share in the blend."""
    key: FilePath | None = None
    """A picture file to blend in. By default the key image is uniform noise, drawn for each model."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        key = torch.rand(task.shape, generator=rng)
        if self.key:
            key = torch.from_numpy(Pictures([self.key], task.shape)[:][0]) / 255
        return Overlay(torch.tensor(self.opacity), key)
