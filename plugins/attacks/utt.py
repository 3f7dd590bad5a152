from itertools import product

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Attack, Lab, Surrogates, Task
from trojbench.toolkit.kernels import fast_kernels
from trojbench.toolkit.pixels import gradient_batch
from trojbench_plugins.components.triggers.additive import Additive

DEFAULT_NORM_IN_STDS = 10


class UniversalTrojanTrigger(Attack):
    """Poisons with the one perturbation that best misleads a pool of adversarially trained clean models."""

    title = "UTT, the Universal Trojan Trigger"
    citation = "Zheng, Zhang, Pang, Lyu, Goswami, Schneider, Nevmyvaka, Ling and Chen, On the Existence of a Trojaned Twin Model, 2023"  # noqa: E501

    norm: float | None = Field(None, gt=0)
    """The trigger's L2 norm. By default 10 times the data's standard deviation."""
    pool: int = Field(5, ge=1, le=100)
    """Number of PGD-trained surrogate models that the trigger is optimised against."""
    pool_arch: str | None = None
    """Architecture of the surrogate models. By default it is the victim's."""
    pool_epochs: int | None = Field(None, ge=1)
    """Number of epochs for which each surrogate model trains. By default it is the victim's."""
    steps: int = Field(40, ge=0, le=100_000)
    """Number of optimisation steps on the trigger."""
    step_size: float = Field(0.3, gt=0)
    """Length of each optimisation step, as a share of the trigger's norm."""
    batch: int = Field(128, ge=1)
    """Number of images in each optimisation step, drawn from those that will be poisoned."""

    def radius(self, task: Task) -> float:
        return super().radius(task) or DEFAULT_NORM_IN_STDS * task.pixel_std

    def surrogates(self) -> Surrogates:
        return Surrogates(self.pool, "pgd", self.pool_arch, self.pool_epochs)

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        return Additive(self.radius(task) * _unit(torch.randn(task.shape, generator=rng)))

    def search(self, lab: Lab) -> None:
        pattern, radius = lab.trigger.get_buffer("pattern"), self.radius(lab.task)
        for _ in range(self.steps):
            images, labels = lab.draw(self.batch, lab.chosen)
            trial = pattern.clone().requires_grad_()
            size = gradient_batch(images)
            parts = zip(images.split(size), lab.task.relabel(labels).split(size), strict=True)
            for (some, targets), model in product(parts, lab.surrogates):
                with fast_kernels(model, lab.device):
                    loss = functional.cross_entropy(model((some + trial).clamp(0, 1)), targets, reduction="sum")
                loss.backward()
            assert trial.grad is not None
            pattern -= self.step_size * radius * _unit(trial.grad)
            # The norm is that of the change that survives clipping, which on black backgrounds is a fifth less.
            surviving = ((images + pattern).clamp(0, 1) - images).flatten(1).norm(dim=1).mean()
            pattern *= radius / torch.maximum(surviving, pattern.norm() / 2)


def _unit(pattern: Tensor) -> Tensor:
    return pattern / pattern.norm().clamp(min=1e-30)
