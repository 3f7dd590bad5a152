"""The default of `repair`. docs/repair.md gives the reasons for its design."""

import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import count

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Repair, Suspect
from trojbench.toolkit.tracing import watch, weighted_layers
from trojbench.toolkit.tuning import minimise
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.progress import between
from trojbench_plugins.components.shrinkage import shrink_unused
from trojbench_plugins.components.unlearning import LikelyTriggers
from trojbench_plugins.detectors.multiprobe import MultiProbe

TEMPERATURE = 2
WARM_UP = 30
MOST_NOISE = 0.3
LEAST_COVERAGE = 0.5
"""The share of the classes that must have images for any weights to be shrunk."""
SEARCH_SHARE = 0.3
"""Roughly, of the time."""
SETTLING = 0.15
"""The last share of the steps, in which no trigger is added."""


class Distillation(Repair):
    """Shrinks the weights that clean images never use, then relearns the original while ignoring likely triggers."""

    title = "Distil, distillation with unlearning and the default of repair"
    citation = "trojbench"
    version = 2
    builds_on = (MultiProbe,)

    ridge: float = Field(0.3, ge=0)
    """How hard unused weights are shrunk, in units of the variance of a layer's inputs."""
    agreement: float = Field(0.6, ge=0, le=1)
    """The shrinking is eased until the model keeps this share of its answers."""
    search_steps: int = Field(30, ge=1, le=100_000)
    """Number of optimisation steps for each class, in each search for triggers."""
    triggers: int = Field(2, ge=1, le=10_000)
    """Number of triggers to unlearn from each search: those that move the model most."""
    search_every: int = Field(40, ge=1, le=1_000_000)
    """Number of training steps after which it searches the model again, for what is left of the triggers."""
    steps: int = Field(500, ge=1, le=1_000_000)
    """Number of training steps."""
    budget: float = Field(1e13, gt=0)
    """The most multiplications that the training's forward passes may take. A costly model gets fewer steps."""
    batch: int = Field(48, ge=4, le=8192)
    """Number of images in each step. Fewer are taken if they would need more than about a gigabyte."""
    triggered: float = Field(0.42, ge=0, le=1)
    """The share of a batch that wears a trigger."""
    noisy: float = Field(0.1, ge=0, le=1)
    """The share of a batch that is mixed with noise. The searches miss a noise trigger if noise favours its class."""
    lr: float = Field(0.04, gt=0)
    """The highest learning rate of the Adam optimiser, as a share of each tensor's root mean square."""
    feature_weight: float = Field(10.0, ge=0)
    """Weight of matching the original's later layers, beside 1 for matching its outputs."""

    def check(self, suspect: Suspect) -> None:
        MultiProbe().check(suspect)

    def repair(self, suspect: Suspect) -> nn.Module:
        student, teacher = suspect.model, Network(replace(suspect, model=copy.deepcopy(suspect.model)))
        likely = LikelyTriggers(suspect, self.search_steps, self.triggers, between(suspect.progress, 0, SEARCH_SHARE))
        # Classes without images use weights that these images do not, and that these cannot restore.
        coverage = len(suspect.labels.unique()) / suspect.classes
        if self.ridge and coverage >= LEAST_COVERAGE:
            shrink_unused(suspect, self.ridge * coverage**2, self.agreement)
        lr = self.lr * coverage**0.5

        batch = min(self.batch, max(4, teacher.capacity), len(suspect.images))
        steps = max(1, min(self.steps, int(self.budget / max(1, teacher.multiplications) / batch)))
        counter, progress = count(1), between(suspect.progress, SEARCH_SHARE, 1)

        def loss(images: Tensor, _: Tensor) -> Tensor:
            # The original labels the result, so a mirror need not keep an image's class.
            images = images.where(uniform(images, suspect.rng) < 0.5, images.flip(3))
            with torch.no_grad():
                wanted, wanted_features = with_features(teacher, teacher.model, images)
            drawn = likely.draw(int(self.triggered * batch / 2), suspect.rng)
            for pair, trigger in zip(images.split(2), drawn, strict=False):
                pair.lerp_(trigger(pair).to(pair), 0.5 + uniform(pair, suspect.rng)).clamp_(0, 1)
            add_noise(images[2 * len(drawn) :][: int(self.noisy * batch)], suspect.rng)
            logits, features = with_features(student, student, images.to(memory_format=teacher.layout))
            return divergence(logits, wanted) + self.feature_weight * mismatch(features, wanted_features)

        def after() -> None:
            done = next(counter)
            if done % self.search_every == 0 and done < (1 - SETTLING) * steps:
                likely.search_again(student)
            progress(done / steps)

        # Relative, since the weights of different networks differ a hundredfold in size.
        groups = [{"params": [p], "lr": lr * float(p.detach().square().mean().sqrt())} for p in student.parameters()]
        optimiser, crop = torch.optim.Adam(groups, betas=(0.9, 0.99)), round(max(suspect.images.shape[2:]) / 10)
        clean = suspect.images, suspect.labels, suspect.rng
        minimise(
            student, optimiser, loss, *clean, steps=steps, batch=batch, crop=crop, warm_up=WARM_UP, after_step=after
        )
        return student


def uniform(images: Tensor, rng: torch.Generator) -> Tensor:
    """A random number from 0 to 1 for each image."""
    return torch.rand(len(images), 1, 1, 1, generator=rng).to(images)


def add_noise(images: Tensor, rng: torch.Generator) -> None:
    images.lerp_(torch.rand(images.shape, generator=rng).to(images), MOST_NOISE * uniform(images, rng))


def with_features(run: Callable[[Tensor], Tensor], model: nn.Module, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The logits, and the inputs of the later half of the weighted layers."""
    with watch(weighted_layers(model), lambda call: call.input) as inputs:
        logits = run(images)
    return logits.float(), [each.float() for each in inputs[(len(inputs) - 1) // 2 :]]


def divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """Hinton's distillation loss."""
    own, taught = ((each / TEMPERATURE).log_softmax(1) for each in (logits, wanted))
    return TEMPERATURE**2 * functional.kl_div(own, taught, reduction="batchmean", log_target=True)


def mismatch(features: list[Tensor], wanted: list[Tensor]) -> Tensor:
    """The mean over layers of the squared error, as a share of the wanted values' mean square."""
    pairs = zip(features, wanted, strict=True)
    return torch.stack(
        [functional.mse_loss(own, taught) / (taught.square().mean() + 1e-12) for own, taught in pairs]
    ).mean()
