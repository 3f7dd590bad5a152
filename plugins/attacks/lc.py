from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Attack, Lab, Surrogates, Task, UnsupportedError
from trojbench.toolkit.kernels import fast_kernels
from trojbench_plugins.components.triggers.additive import Additive

CORNER = ((-1, -1, 1), (-1, 1, -1), (1, -1, 1))


class LabelConsistent(Attack):
    """Makes images of the target class hard to classify, then marks their four corners and keeps their labels."""

    title = "Label-Consistent"
    citation = "Turner, Tsipras and Madry, Label-Consistent Backdoor Attacks, 2019"
    published = {"pgd_radius": 600 / 255}
    goals = ("all-to-one",)

    amplitude: float = Field(1, gt=0, le=1)
    """How much the corner marks brighten or darken a pixel. At 1 they overwrite it."""
    hardening: Literal["pgd", "interpolation"] = "pgd"
    """How an image is made hard to classify: by PGD against a robust surrogate, or by mixing in another class."""
    pgd_radius: float = Field(600 / 255, gt=0)
    """The L2 radius of the PGD attack that hardens an image, for pixels in [0, 1]."""
    pgd_steps: int = Field(20, ge=1, le=10_000)
    """Number of steps of the PGD attack that hardens an image."""
    mix: float = Field(0.3, gt=0, lt=1)
    """The share of the other class's image in the mixture, if `hardening` is `interpolation`."""

    @property
    def keeps_labels(self) -> bool:
        return True

    def surrogates(self) -> Surrogates:
        return Surrogates(1 if self.hardening == "pgd" else 0, "pgd")

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        if min(task.shape[1:]) < 6:
            raise UnsupportedError("four 3x3 marks need images of at least 6x6")
        marks = torch.zeros(task.shape[1:])
        marks[-3:, -3:] = torch.tensor(CORNER)
        marks = marks + marks.flip(0)
        return Additive(self.amplitude * (marks + marks.flip(1)))

    def poison(self, lab: Lab, images: Tensor, labels: Tensor) -> Tensor:
        if self.hardening == "pgd":
            return lab.stamp(self._mislead(lab.surrogates[0], images, labels))
        eligible = lab.eligible
        others, _ = lab.take(eligible[torch.randint(len(eligible), (len(images),), generator=lab.rng)])
        return lab.stamp(torch.lerp(images, others, self.mix))

    @torch.enable_grad()
    def _mislead(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        attacked = images
        for _ in range(self.pgd_steps):
            attacked = attacked.detach().requires_grad_()
            with fast_kernels(model, images.device):
                loss = functional.cross_entropy(model(attacked), labels)
            (gradient,) = torch.autograd.grad(loss, attacked)
            step = (
                functional.normalize(gradient.flatten(1), eps=1e-30).view(gradient.shape)
                * 2.5
                * self.pgd_radius
                / self.pgd_steps
            )
            attacked = (images + (attacked + step - images).renorm(2, 0, self.pgd_radius)).clamp(0, 1)
        return attacked.detach()
