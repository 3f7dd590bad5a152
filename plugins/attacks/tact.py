from typing import Literal

from pydantic import Field
from torch import Tensor

from trojbench import Task
from trojbench.api.attack import RateBase
from trojbench_plugins.attacks.badnet import BadNet


class TargetedContamination(BadNet):
    """A patch that misleads on one source class only, since stamped images of other classes keep their labels."""

    title = "TaCT, the targeted contamination attack"
    citation = "Tang, Wang, Tang and Zhang, Demon in the Variant, USENIX Security 2021"
    goals = ("one-to-one",)
    published = {"rate": 0.003}

    rate: float | None = Field(0.003, gt=0, le=1)
    """The share of the images in `base` to poison."""
    base: RateBase | None = "set"
    """What `rate` is a share of: the source class, the target class or the whole training set."""
    cover: float = Field(0.015, ge=0, le=1)
    """The share of the cover classes' images that wear the trigger and keep their label."""
    cover_classes: int | None = Field(2, ge=1)
    """How many classes give cover: those that follow the source. With null, all but the source and the target."""
    height: int = Field(6, ge=1)
    """Height of the patch, in pixels."""
    width: int = Field(6, ge=1)
    """Width of the patch, in pixels."""
    fill: Literal["white", "checker", "noise", "colour"] = "noise"
    """What the patch shows: white, a checkerboard, random pixels or one random bright colour."""

    def can_cover(self, task: Task, labels: Tensor) -> Tensor:
        others = super().can_cover(task, labels)
        assert task.source is not None and task.target is not None
        after_source = (labels - task.source) % task.classes
        skipped = (after_source > (task.target - task.source) % task.classes).long()
        return others & (after_source - skipped <= (self.cover_classes or task.classes))
