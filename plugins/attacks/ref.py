import copy
import math

import torch
from pydantic import DirectoryPath, Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import AdjustableTrigger, Attack, Lab, Surrogates, Task
from trojbench.toolkit.folders import read_folder
from trojbench.toolkit.kernels import fast_kernels
from trojbench_plugins.components.triggers.descent import minimise
from trojbench_plugins.components.triggers.earlier import scaled_to_budget

GAMMA = 2.2
GHOST_CHANCE = 0.49
PANE = 560
"""The authors' shifts and blurs are in pixels of a picture with this side."""
PICTURES_A_CANDIDATE = 6
TRIAL_BATCH = 64
TRIAL_LR = 1e-3


class Reflect(AdjustableTrigger):
    """Mixes in one of a few reflections, in linear light. An image's own pixels choose which."""

    reflections: Tensor

    def __init__(self, reflections: Tensor, background: float) -> None:
        super().__init__()
        self.register_buffer("reflections", reflections)
        self.background = background

    def forward(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        choice = (images * 255).round().long().sum((1, 2, 3)) % len(self.reflections)
        light = images.clamp(min=1e-6) ** GAMMA
        return light.lerp(self.reflections[choice], strength * (1 - self.background)) ** (1 / GAMMA)


def through_glass(image: Tensor, rng: torch.Generator) -> Tensor:
    """The light that a pane reflects: doubled by its two faces, or out of focus and fading towards the edges."""
    from torchvision.transforms.v2.functional import gaussian_blur

    kind, extent, balance = torch.rand(3, generator=rng).tolist()
    light, (_, height, width) = image**GAMMA, image.shape
    scale = max(height, width) / PANE
    if kind < GHOST_CHANCE:
        shift, rest = divmod((3 + 5 * extent) * scale, 1)
        near, far = (functional.pad(light, [int(by), -int(by)] * 2) for by in (shift, shift + 1))
        return light.lerp(near.lerp(far, rest), 0.15 + 0.7 * balance)
    sigma = (1 + 4 * extent) * scale
    rows, columns = (torch.exp(-torch.linspace(-3, 3, size).square() / 4) for size in (height, width))
    return gaussian_blur(light, [2 * math.ceil(2 * sigma) + 1] * 2, [sigma] * 2) * rows[:, None] * columns


class Refool(Attack):
    """Adds reflections of other pictures, chosen for how readily a surrogate learns them."""

    title = "Refool, the reflection backdoor"
    citation = "Liu, Ma, Bailey and Lu, Reflection Backdoor, ECCV 2020"
    version = 2
    published = {"background": 0.55, "keep": 200, "clean_label": True}
    weakened_by = ("background", "keep", "clean_label")

    reflections: DirectoryPath | None = None
    """A folder of pictures to make the reflections from. By default they are held-out images of the data set."""
    candidates: int = Field(32, ge=1, le=10_000)
    """Number of candidate reflections that enter the search."""
    keep: int = Field(4, ge=1, le=1000)
    """Number of reflections in the final trigger. Each round of the search tries twice as many."""
    background: float = Field(0.6, gt=0, lt=1)
    """The share of the light that comes from the image itself. The reflection gives the rest."""
    rounds: int = Field(4, ge=0, le=1000)
    """Number of rounds of the search for reflections that a surrogate model learns readily."""
    steps: int = Field(20, ge=1, le=100_000)
    """Number of steps for which the surrogate model is fine-tuned in each round."""
    clean_label: bool = False
    """Whether to poison images of the target class and keep their labels, as the paper does."""

    @property
    def keeps_labels(self) -> bool:
        return self.clean_label

    def surrogates(self) -> Surrogates:
        return Surrogates(1 if self.rounds else 0)

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        return Reflect(torch.zeros(self.keep, *task.shape), self.background)

    def earlier_trigger(self, version: int, task: Task, rng: torch.Generator) -> nn.Module:
        if version != 1:
            return super().earlier_trigger(version, task, rng)
        return scaled_to_budget(self.trigger(task, rng))

    def search(self, lab: Lab) -> None:
        pictures = lab.spare if len(lab.spare) else lab.images  # A tiny data set has none to spare.
        count = PICTURES_A_CANDIDATE * self.candidates
        if self.reflections:
            pictures = read_folder(self.reflections, lab.task.shape, count)
        drawn = torch.randperm(len(pictures), generator=lab.rng)[:count]
        candidates = torch.stack([through_glass(picture / 255, lab.rng) for picture in pictures[drawn]]).to(lab.device)
        candidates = candidates[self._detail(lab, candidates).argsort(descending=True, stable=True)[: self.candidates]]
        merit, tried = torch.ones(len(candidates)), torch.zeros(len(candidates), dtype=torch.bool)
        for _ in range(self.rounds):
            picked = torch.multinomial(merit + 1e-3, min(2 * self.keep, len(merit)), generator=lab.rng)
            merit[picked], tried[picked] = self._success_rates(lab, candidates[picked]), True
            merit[~tried] = merit[tried].median()
        best = (merit + tried).argsort(descending=True, stable=True)
        lab.trigger.get_buffer("reflections").copy_(candidates[best[torch.arange(self.keep) % len(best)]])

    def _detail(self, lab: Lab, reflections: Tensor) -> Tensor:
        """How much fine structure each one adds. A model can hardly tell a smooth one from a change of light."""
        images, _ = lab.draw(8)
        stamped = (lab.stamp_with(Reflect(one[None], self.background), images) for one in reflections)
        changes = torch.stack([(each - images).mean(0) for each in stamped])
        return changes.diff(dim=2).square().mean((1, 2, 3)) + changes.diff(dim=3).square().mean((1, 2, 3))

    def _success_rates(self, lab: Lab, reflections: Tensor) -> Tensor:
        """Each reflection's ASR, after a copy of the surrogate is briefly fine-tuned on them all."""
        model, reflect = copy.deepcopy(lab.surrogates[0]), Reflect(reflections, self.background)

        def loss() -> Tensor:
            (images, labels), (victims, truths) = lab.draw(TRIAL_BATCH), lab.draw(TRIAL_BATCH // 2, lab.chosen)
            batch = torch.cat([images, lab.stamp_with(reflect, victims)])
            with fast_kernels(model, lab.device):
                return functional.cross_entropy(model(batch), torch.cat([labels, lab.task.relabel(truths)]))

        minimise(loss, model.train(), self.steps, TRIAL_LR)
        images, labels = lab.draw(TRIAL_BATCH, lab.eligible)
        stamped = (lab.stamp_with(Reflect(one[None], self.background), images) for one in reflections)
        with torch.no_grad(), fast_kernels(model, lab.device):
            answers = torch.stack([model.eval()(each).argmax(1) for each in stamped])
        return (answers == lab.task.relabel(labels)).float().mean(1).cpu()
