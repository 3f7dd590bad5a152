import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Accomplice, AdjustableTrigger, Attack, Batch, Lab, Task
from trojbench.api.attack import Stamp
from trojbench_plugins.components.triggers.earlier import scaled_to_budget


class Warp(AdjustableTrigger):
    """A weaker form moves each pixel less far in the same direction."""

    grid: Tensor
    identity: Tensor

    def __init__(self, grid: Tensor, identity: Tensor) -> None:
        super().__init__()
        self.register_buffer("grid", grid.clamp(-1, 1))
        self.register_buffer("identity", identity, persistent=False)

    def forward(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        grid = self.identity.lerp(self.grid, strength).expand(len(images), -1, -1, -1)
        return functional.grid_sample(images, grid, align_corners=True)


class NoiseMode(Accomplice):
    """Shows randomly disturbed warps under their true labels, so that only the exact warp becomes the trigger."""

    capturable = True

    def __init__(self, stamp: Stamp, chance: float, jitter: float) -> None:
        super().__init__()
        self.stamp = stamp
        self.chance = chance
        self.jitter = jitter

    def edit(self, batch: Batch, rng: torch.Generator) -> Batch:
        images = batch.images
        count, _, height, width = images.shape
        noisy = (torch.rand(count, generator=rng, device=images.device) < self.chance) & ~batch.poisoned
        jitter = (2 * torch.rand(count, height, width, 2, generator=rng, device=images.device) - 1) / height
        warp = self.stamp.trigger
        warped = Stamp(Warp(warp.grid + self.jitter * jitter, warp.identity), self.stamp.radius)(images)
        return batch._replace(images=torch.where(noisy.view(-1, 1, 1, 1), warped, images))


class WaNet(Attack):
    """Warps the image with a smooth random field."""

    title = "WaNet, the warping-based backdoor"
    citation = "Nguyen and Tran, WaNet, ICLR 2021"
    version = 2
    poisons = "batches"
    published = {"k": 4, "strength": 0.5, "jitter": 1, "noise_ratio": 2, "rate": 0.1}
    weakened_by = ("noise_ratio",)

    k: int = Field(4, ge=2, le=256)
    """Number of control points of the warp along each side of the image."""
    strength: float = Field(0.5, gt=0)
    """Strength of the warp, which the paper calls s. A pixel moves by about half this many pixels."""
    noise_ratio: float = Field(2, ge=0)
    """How many images get a randomly disturbed warp and keep their label (noise mode), for each poisoned image."""
    jitter: float = Field(1, gt=0)
    """How far noise mode disturbs the warp, in the units of `strength`."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        _, height, width = task.shape
        control = 2 * torch.rand(1, 2, self.k, self.k, generator=rng) - 1
        field = functional.interpolate(
            control / control.abs().mean(), (height, width), mode="bicubic", align_corners=True
        )
        identity = functional.affine_grid(torch.eye(2, 3)[None], [1, *task.shape], align_corners=True)
        return Warp(identity + self.strength * field.permute(0, 2, 3, 1) / torch.tensor([width, height]), identity)

    def earlier_trigger(self, version: int, task: Task, rng: torch.Generator) -> nn.Module:
        if version != 1:
            return super().earlier_trigger(version, task, rng)
        return scaled_to_budget(self.trigger(task, rng))

    def accomplice(self, lab: Lab) -> Accomplice | None:
        chance = self.noise_ratio * len(lab.chosen) / max(1, len(lab.labels) - len(lab.chosen))
        return NoiseMode(lab.stamp, chance, self.jitter) if chance else None
