import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Accomplice, Attack, Batch, Lab, Task
from trojbench_plugins.components.triggers.descent import minimise
from trojbench_plugins.components.triggers.generators import UNet, draw_for_gradients
from trojbench_plugins.components.triggers.patches import Overlay


class Generators(nn.Module):
    """Give each image a mask and a pattern of its own."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.for_masks = UNet(channels, 1, width)
        self.for_patterns = UNet(channels, channels, width)

    def masks(self, images: Tensor) -> Tensor:
        """Nearly binary."""
        return (10 * self.for_masks(images).tanh()).mul(2).sigmoid()

    def patterns(self, images: Tensor) -> Tensor:
        return (2 * self.for_patterns(images)).sigmoid()

    def forward(self, images: Tensor) -> Tensor:
        return images.lerp(self.patterns(images), self.masks(images))


def sameness(images: Tensor, outputs: Tensor) -> Tensor:
    """The paper's diversity loss: how much more two images differ than what a generator makes of them."""

    def distances(batch: Tensor) -> Tensor:
        return ((batch - batch.roll(1, 0)).square().mean((1, 2, 3)) + 1e-10).sqrt()

    return (distances(images) / distances(outputs)).mean()


class InputAware(Attack):
    """Generates a trigger for each image, and teaches the model to ignore one that was made for another image."""

    title = "Input-Aware, the dynamic backdoor"
    citation = "Nguyen and Tran, Input-Aware Dynamic Backdoor Attack, NeurIPS 2020"
    poisons = "accomplice"
    published = {"cross_ratio": 1, "diversity": 1, "sparsity": 100, "rate": 0.1}
    weakened_by = ("cross_ratio", "diversity", "sparsity")

    cross_ratio: float = Field(1, ge=0)
    """How many images wear another image's trigger and keep their label, for each poisoned image."""
    diversity: float = Field(1, ge=0)
    """The weight of the loss that keeps different images' patterns apart."""
    density: float = Field(0.032, ge=0, lt=1)
    """The mask value above which a pixel of a mask is penalised."""
    sparsity: float = Field(100, gt=0)
    """Weight of the penalty on mask values above `density`."""
    width: int = Field(16, ge=2, le=256, multiple_of=2)
    """Number of channels in the first layer of the mask generator and of the pattern generator."""
    mask_steps: int = Field(150, ge=0, le=1_000_000)
    """Number of training steps of the mask generator, which is frozen before the victim trains."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        return Generators(task.shape[0], self.width)

    def search(self, lab: Lab) -> None:
        generators = lab.trigger
        assert isinstance(generators, Generators)

        def loss() -> Tensor:
            images, _ = draw_for_gradients(lab, 16)
            masks = generators.masks(images)
            return self.sparsity * (masks - self.density).relu().mean() + sameness(images / lab.task.pixel_std, masks)

        minimise(loss, generators.for_masks, self.mask_steps, 0.003)

    def accomplice(self, lab: Lab) -> Accomplice:
        return JointTraining(self, lab)


class JointTraining(Accomplice):
    """Stamps with gradients, so that the pattern generator learns from the victim's own loss."""

    def __init__(self, attack: InputAware, lab: Lab) -> None:
        super().__init__()
        assert isinstance(lab.trigger, Generators)
        self.attack, self.lab, self.generators = attack, lab, lab.trigger
        self.generators.for_masks.requires_grad_(False)
        self.chance = attack.cross_ratio * len(lab.chosen) / max(1, len(lab.labels) - len(lab.chosen))
        self.sameness: Tensor | float = 0.0

    def edit(self, batch: Batch, rng: torch.Generator) -> Batch:
        images, labels, poisoned = batch
        crossed = (torch.rand(len(images), generator=rng, device=images.device) < self.chance) & ~poisoned
        rows, self.sameness = (poisoned | crossed).nonzero().flatten(), 0.0
        if not len(rows):
            return batch
        owners = images[(rows + crossed[rows]) % len(images)]
        patterns = self.generators.patterns(owners)
        if len(rows) > 1:
            self.sameness = sameness(owners, patterns)
        stamped = self.lab.stamp_with(Overlay(self.generators.masks(owners), patterns), images[rows])
        return Batch(
            images.index_copy(0, rows, stamped), self.lab.task.relabel(labels).where(poisoned, labels), poisoned
        )

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return functional.cross_entropy(model(batch.images), batch.labels) + self.attack.diversity * self.sameness
