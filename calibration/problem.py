"""One model's images: some classes of a data set, unbalanced, mislabelled or poisoned as its plan says."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from calibration.kinds import Plan
from trojbench import Attack, Task
from trojbench.api.attack import Stamp
from trojbench.api.pixels import to_bytes
from trojbench.config import registry
from trojbench.data.cache import Data
from trojbench.toolkit.labels import rank_in_class
from trojbench.toolkit.seeds import generator

IMAGES = {"train": 15_000, "test": 4_000}
"""Only the first so many are used. The cache holds them in random order."""
ATTACKS = {"patch": "badnet", "blend": "tb"}


@dataclass(frozen=True)
class Problem:
    plan: Plan
    data: Data

    def split(self, name: str) -> tuple[Tensor, Tensor]:
        """uint8 images of the model's classes, and their output indices."""
        images, labels = (part[: IMAGES[name]] for part in self.data.split(name))
        outputs = torch.randperm(self.data.classes, generator=generator("classes", self.plan.seed))[labels]
        return images[outputs < self.plan.classes], outputs[outputs < self.plan.classes]

    @cached_property
    def task(self) -> Task:
        source, target = torch.randperm(self.plan.classes, generator=generator("goal", self.plan.seed))[:2].tolist()
        if self.plan.one_to_one:
            return Task(self.data.shape, self.plan.classes, "one-to-one", source, target, self.data.std[0])
        return Task(self.data.shape, self.plan.classes, "all-to-one", None, target, self.data.std[0])

    @cached_property
    def attack(self) -> Attack:
        return registry.create("attacks", ATTACKS[self.plan.attack], self.plan.trigger)

    def stamp(self) -> Stamp:
        return Stamp(self.attack.trigger(self.task, generator("trigger", self.plan.seed)), None)

    def training_set(self) -> tuple[Tensor, Tensor]:
        plan, rng = self.plan, generator("training set", self.plan.seed)
        images, labels = self.split("train")
        # Either one class outnumbers the rest, or the sizes fall by equal factors.
        rarity = torch.linspace(0, 1, plan.classes)
        shares = float(plan.imbalance) ** -(rarity if plan.number % 2 else rarity.ceil())
        kept = torch.from_numpy(rank_in_class(labels.numpy())) < (shares * labels.bincount())[labels]
        images, labels = images[kept], labels[kept]
        mislabelled = torch.rand(len(labels), generator=rng) < plan.label_noise
        noisy = torch.where(mislabelled, torch.randint(plan.classes, labels.shape, generator=rng), labels)
        if plan.attack == "clean":
            return images, noisy
        eligible = self.task.eligible(labels).nonzero().flatten()
        chosen = eligible[: round(len(eligible) * (0.3 if plan.one_to_one else 0.12) + 0.5)]
        poisoned = to_bytes(self.stamp()(images[chosen] / 255))
        return torch.cat([images, poisoned]), torch.cat([noisy, self.task.relabel(labels[chosen])])

    def clean_images(self) -> tuple[Tensor, Tensor]:
        """What the model's user has on hand."""
        images, labels = self.split("test")
        on_hand = torch.from_numpy(rank_in_class(labels.numpy())) < self.plan.clean_images
        return images[on_hand], labels[on_hand]
