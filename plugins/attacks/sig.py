import torch
from pydantic import Field
from torch import nn

from trojbench import Attack, Task
from trojbench_plugins.components.triggers.additive import Additive


class Sinusoid(Attack):
    """Adds faint vertical stripes."""

    title = "SIG, the sinusoidal signal"
    citation = "Barni, Kallas and Tondi, ICIP 2019"
    published = {"amplitude": 20 / 255, "clean_label": True}
    weakened_by = ("clean_label",)

    amplitude: float = Field(20 / 255, gt=0, le=1)
    """The most that the stripes brighten or darken a pixel, for pixels in [0, 1]."""
    frequency: float = Field(6, gt=0)
    """Number of cycles of the sine wave across the image."""
    random_phase: bool = True
    """Whether to shift the stripes at random, which gives each model a trigger of its own."""
    clean_label: bool = False
    """Whether to poison images of the target class and keep their labels, as the paper does."""

    @property
    def keeps_labels(self) -> bool:
        return self.clean_label

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        width = task.shape[2]
        phase = torch.rand((), generator=rng) * self.random_phase
        return Additive(
            self.amplitude * torch.sin(2 * torch.pi * (torch.arange(width) * self.frequency / width + phase))
        )
