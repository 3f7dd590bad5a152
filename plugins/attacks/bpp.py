import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Accomplice, AdjustableTrigger, Attack, Batch, Lab, Task
from trojbench.api.attack import RateBase
from trojbench.api.pixels import rounded
from trojbench.toolkit.pixels import gradient_batch

DIFFUSION = ((0, 1, 7 / 16), (1, -1, 3 / 16), (1, 0, 5 / 16), (1, 1, 1 / 16))
"""Floyd and Steinberg's shares of a pixel's error, by the neighbour's offset in rows and columns."""


class Quantise(AdjustableTrigger):
    """A weaker form has more levels."""

    def __init__(self, levels: int, dithering: bool) -> None:
        super().__init__()
        self.levels, self.dithering = levels, dithering

    def forward(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        step = (images.new_ones(len(images), 1, 1, 1) * strength / (self.levels - 1)).clamp(min=1e-4)
        return step * (_dithered(images / step) if self.dithering else (images / step).round())


def _dithered(values: Tensor) -> Tensor:
    """Pixels with the same column + 2 x row do not depend on each other, so each such line is rounded at once."""
    height, width = values.shape[2:]
    padded = nn.functional.pad(values, [1, 1, 0, 1])
    for line in range(width + 2 * (height - 1)):
        rows = torch.arange(max(0, (line - width + 2) // 2), min(height, line // 2 + 1), device=values.device)
        columns = line - 2 * rows + 1
        exact = padded[..., rows, columns]
        padded[..., rows, columns] = exact.round()
        for down, right, share in DIFFUSION:
            padded[..., rows + down, columns + right] += share * (exact - exact.round())
    return padded[..., :-1, 1:-1]


class Negatives(Accomplice):
    """Adds other images' quantisation errors under true labels, so that mere noise does not become the trigger."""

    capturable = True
    errors: Tensor

    def __init__(self, lab: Lab, chance: float) -> None:
        super().__init__()
        self.lab, self.chance = lab, chance
        count = min(len(lab.labels), gradient_batch(lab.images))
        self.register_buffer("errors", torch.empty(count, *lab.task.shape), persistent=False)

    def before_epoch(self, model: nn.Module, epoch: int) -> None:
        images, _ = self.lab.draw(len(self.errors))
        self.errors.copy_(self.lab.stamp(images) - images)

    def edit(self, batch: Batch, rng: torch.Generator) -> Batch:
        images, count = batch.images, len(batch.images)
        negative = (torch.rand(count, generator=rng, device=images.device) < self.chance) & ~batch.poisoned
        errors = self.errors[torch.randint(len(self.errors), (count,), generator=rng, device=images.device)]
        return batch._replace(images=rounded(images + errors).where(negative.view(-1, 1, 1, 1), images))


class BppAttack(Attack):
    """Lowers the colour depth of the image."""

    title = "BppAttack, the bits-per-pixel attack"
    citation = "Wang, Zhai and Ma, BppAttack, CVPR 2022"
    poisons = "batches"
    published = {"levels": 8, "negative_ratio": 1, "rate": 0.2}
    weakened_by = ("levels", "negative_ratio")

    levels: int = Field(8, ge=2, le=128)
    """Number of levels to which each colour channel is reduced."""
    dithering: bool = False
    """Whether to spread each pixel's rounding error over its neighbours, which hides the bands of colour."""
    negative_ratio: float = Field(1, ge=0)
    """How many images get another image's rounding error and keep their label, for each poisoned image."""

    def rate_and_base(self, task: Task) -> tuple[float, RateBase]:
        return self.rate or 0.2, super().rate_and_base(task)[1]

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        return Quantise(self.levels, self.dithering)

    def accomplice(self, lab: Lab) -> Accomplice | None:
        chance = self.negative_ratio * len(lab.chosen) / max(1, len(lab.labels) - len(lab.chosen))
        return Negatives(lab, chance) if chance else None
