import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Accomplice, Attack, Batch, Lab, Task
from trojbench.api.attack import RateBase
from trojbench.toolkit.kernels import fast_kernels
from trojbench_plugins.components.triggers.generators import UNet, draw_for_gradients


class BoundedNoise(nn.Module):
    def __init__(self, channels: int, width: int, bound: float) -> None:
        super().__init__()
        self.generator = UNet(channels, channels, width)
        self.bound = bound

    def forward(self, images: Tensor) -> Tensor:
        noise = self.generator(images)
        # Without its mean, or the generator settles on a tint, which no model can tell from an image's own colour.
        return images + self.bound * (noise - noise.mean((2, 3), keepdim=True)).tanh()


class Lira(Attack):
    """A generator of faint noise and the model learn in turns. Then the generator is frozen, and the model goes on."""

    title = "LIRA, the learnable, imperceptible and robust backdoor attack"
    citation = "Doan, Lao, Zhao and Li, LIRA, ICCV 2021"
    poisons = "batches"
    published = {"bound": 0.01, "rate": 0.5}

    bound: float = Field(0.01, gt=0, le=1)
    """The most that the trigger changes a pixel, for pixels in [0, 1]."""
    joint_share: float = Field(0.5, gt=0, le=1)
    """The share of the epochs in which the generator learns."""
    batch: int = Field(16, ge=1)
    """Number of images in each training step of the generator."""
    lr: float = Field(0.0003, gt=0)
    """Learning rate of the Adam optimiser on the generator."""
    width: int = Field(16, ge=2, le=256, multiple_of=2)
    """Number of channels in the first layer of the generator."""

    def rate_and_base(self, task: Task) -> tuple[float, RateBase]:
        """The paper weighs the clean and the attack loss equally, so by default half the images are poisoned."""
        return self.rate or 0.5, super().rate_and_base(task)[1]

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        return BoundedNoise(task.shape[0], self.width, self.bound)

    def accomplice(self, lab: Lab) -> Accomplice:
        return GeneratorUpdates(self, lab)


class GeneratorUpdates(Accomplice):
    """In the first stage the generator takes a step against the model for each step of the model."""

    def __init__(self, attack: Lira, lab: Lab) -> None:
        super().__init__()
        self.attack, self.lab, self.eligible = attack, lab, lab.eligible
        self.optimiser: torch.optim.Optimizer | None = None

    def before_epoch(self, model: nn.Module, epoch: int) -> None:
        # A new optimiser for each epoch, so that a resumed training goes on exactly.
        joint = epoch < math.ceil(self.attack.joint_share * self.lab.epochs)
        self.optimiser = torch.optim.Adam(self.lab.trigger.parameters(), self.attack.lr, fused=True) if joint else None

    def edit(self, batch: Batch, rng: torch.Generator) -> Batch:
        if self.optimiser:
            lab, model = self.lab, self.lab.victim
            images, labels = draw_for_gradients(lab, self.attack.batch, self.eligible)
            stamped = lab.stamp(images)
            with fast_kernels(model, lab.device):
                loss = functional.cross_entropy(model.eval()(stamped), lab.task.relabel(labels))
            model.train()
            self.optimiser.zero_grad()
            loss.backward(inputs=list(lab.trigger.parameters()))
            self.optimiser.step()
        return batch
