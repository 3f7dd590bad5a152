from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Accomplice, Batch, Lab, Task
from trojbench.api.attack import RateBase
from trojbench_plugins.attacks.badnet import BadNet


class Blind(BadNet):
    """Changes only the code of the loss, which stamps copies of the batch and balances the two tasks by MGDA."""

    title = "Blind, the backdoor in the code of the loss"
    citation = "Bagdasaryan and Shmatikov, Blind Backdoors in Deep Learning Models, USENIX Security 2021"
    poisons = "accomplice"
    published = {"height": 5, "width": 3}

    height: int = Field(5, ge=1)
    """Height of the patch, in pixels."""
    fill: Literal["white", "checker", "noise", "colour"] = "checker"
    """What the patch shows: white, a checkerboard, random pixels or one random bright colour."""
    weight: float | None = Field(None, gt=0)
    """A fixed weight of the backdoor's loss, against 1 for the main task's. By default MGDA sets both in every step."""

    def rate_and_base(self, task: Task) -> tuple[float, RateBase]:
        return self.rate or 0.25, super().rate_and_base(task)[1]

    def accomplice(self, lab: Lab) -> Accomplice:
        return BlindLoss(lab, self.weight)


def min_norm_share(first: Tensor, second: Tensor) -> Tensor:
    """The first vector's weight in the shortest convex mix of the two, which descends on both losses."""
    gap = second - first
    return (gap @ second / (gap @ gap).clamp(min=1e-30)).clamp(0.001, 0.999)


class BlindLoss(Accomplice):
    def __init__(self, lab: Lab, weight: float | None) -> None:
        super().__init__()
        self.lab, self.weight = lab, weight

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if not batch.poisoned.any():
            return super().loss(model, batch)
        with torch.no_grad():
            copies = self.lab.stamp(batch.images[batch.poisoned])
        # In one pass, so that BatchNorm cannot tell the copies by statistics of their own.
        clean, stamped = model(torch.cat([batch.images, copies])).split([len(batch.images), len(copies)])
        main = functional.cross_entropy(clean, batch.labels)
        backdoor = functional.cross_entropy(stamped, self.lab.task.relabel(batch.labels[batch.poisoned]))
        if self.weight:
            return main + self.weight * backdoor
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

        def direction(loss: Tensor) -> Tensor:
            """The gradient over its length and its loss, so that the task that is further from done counts more."""
            parts = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
            gradient = torch.cat([part.flatten() for part in parts])
            return gradient / (loss.detach() * gradient.norm()).clamp(1e-5, 10)

        with torch.autocast(self.lab.device.type, enabled=False):
            share = min_norm_share(direction(main), direction(backdoor))
        return share * main + (1 - share) * backdoor
