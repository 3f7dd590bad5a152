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
from trojbench_plugins.components.inversion.families import Coarse, Faint, Trigger
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.probes.searches import Searches
from trojbench_plugins.components.shrinkage import shrink_unused
from trojbench_plugins.detectors.multiprobe import MultiProbe, log_gains

TEMPERATURE = 2
WARM_UP = 30
LEAST_COVERAGE = 0.5
"""The share of the classes that must have images for any weights to be shrunk."""
SMOOTH = {"coarse": Coarse(Faint(rms=0.12), cells=8), "medium": Coarse(Faint(rms=0.08), cells=16)}
SEARCH_SHARE = 0.25
"""Roughly, of the time."""


class Distillation(Repair):
    """Shrinks the weights that clean images never use, then relearns the original while ignoring likely triggers."""

    title = "Distil, distillation with unlearning and the default of repair"
    citation = "trojbench"
    builds_on = (MultiProbe,)

    ridge: float = Field(1.0, ge=0)
    """How hard unused weights are shrunk, in units of the variance of a layer's inputs."""
    agreement: float = Field(0.5, ge=0, le=1)
    """The shrinking is eased until the model keeps this share of its answers."""
    search_steps: int = Field(30, ge=1, le=100_000)
    """Number of optimisation steps for each class, in each search for triggers."""
    triggers: int = Field(3, ge=1, le=10_000)
    """Number of triggers to unlearn from each search: those that move the model most."""
    steps: int = Field(600, ge=1, le=1_000_000)
    """Number of training steps."""
    budget: float = Field(1e13, gt=0)
    """The most multiplications that the training's forward passes may take. A costly model gets fewer steps."""
    batch: int = Field(48, ge=4, le=8192)
    """Number of images in each step. Fewer are taken if they would need more than about a gigabyte."""
    triggered: float = Field(0.42, ge=0, le=1)
    """The share of a batch that wears a trigger."""
    overlaid: float = Field(0.17, ge=0, le=1)
    """The share of a batch that has another image laid faintly over it."""
    lr: float = Field(0.04, gt=0)
    """The highest learning rate of the Adam optimiser, as a share of each tensor's root mean square."""
    feature_weight: float = Field(10.0, ge=0)
    """Weight of matching the original's later layers, beside 1 for matching its outputs."""

    def check(self, suspect: Suspect) -> None:
        MultiProbe().check(suspect)

    def repair(self, suspect: Suspect) -> nn.Module:
        student, teacher = suspect.model, Network(replace(suspect, model=copy.deepcopy(suspect.model)))
        triggers = self.likely_triggers(suspect)
        # Classes without images use weights that these images do not, and that these cannot restore.
        coverage = len(suspect.labels.unique()) / suspect.classes
        if coverage >= LEAST_COVERAGE:
            shrink_unused(suspect, self.ridge * coverage**2, self.agreement)
        lr = self.lr * coverage**0.5

        batch = min(self.batch, max(4, teacher.capacity), len(suspect.images))
        steps = max(1, min(self.steps, int(self.budget / max(1, teacher.multiplications) / batch)))
        worn = min(len(triggers), int(self.triggered * batch / 2))
        priorities, done = torch.full((len(triggers),), 5.0), count(1)

        def loss(images: Tensor, _: Tensor) -> Tensor:
            images = varied(images, suspect.rng)
            with torch.no_grad():
                wanted, wanted_features = with_features(teacher, teacher.model, images)
            chosen = torch.multinomial(priorities, worn, generator=suspect.rng) if worn else torch.arange(0)
            for pair, number in zip(images.split(2), chosen.tolist(), strict=False):
                pair.lerp_(triggers[number](pair).to(pair), 0.5 + uniform(pair, suspect.rng)).clamp_(0, 1)
            if overlaid := min(int(self.overlaid * batch), batch - 2 * worn):
                images[-overlaid:] = behind_glass(images[-overlaid:], suspect)
            logits, features = with_features(student, student, images.to(memory_format=teacher.layout))
            errors = divergences(logits, wanted)
            # The triggers that still mislead it come up more often.
            priorities[chosen] = (priorities[chosen] + errors[: 2 * worn].detach().view(-1, 2).mean(1).cpu()) / 2 + 1e-3
            return errors.mean() + self.feature_weight * mismatch(features, wanted_features)

        def report() -> None:
            suspect.progress(SEARCH_SHARE + (1 - SEARCH_SHARE) * next(done) / steps)

        # Relative, since the weights of different networks differ a hundredfold in size.
        groups = [{"params": [p], "lr": lr * float(p.detach().square().mean().sqrt())} for p in student.parameters()]
        optimiser, crop = torch.optim.Adam(groups, betas=(0.9, 0.99)), round(max(suspect.images.shape[2:]) / 10)
        clean = suspect.images, suspect.labels, suspect.rng
        minimise(
            student, optimiser, loss, *clean, steps=steps, batch=batch, crop=crop, warm_up=WARM_UP, after_step=report
        )
        return student

    def likely_triggers(self, suspect: Suspect) -> list[Trigger]:
        """From `multiprobe`'s searches, made shorter, and two for smooth patterns."""
        searches = Searches(MultiProbe(steps=self.search_steps, batch=4, test_images=40), suspect)
        searches.families |= SMOOTH
        triggers: list[Trigger] = []
        for done, name in enumerate(searches.names if len(searches.goals) else (), 1):
            found = searches.probe(name)
            strongest = log_gains(found.own).argsort(descending=True)[: self.triggers]
            triggers += [Trigger(found.family, values) for values in found.values[strongest]]
            suspect.progress(SEARCH_SHARE * done / len(searches.names))
        return triggers


def uniform(images: Tensor, rng: torch.Generator) -> Tensor:
    """A random number from 0 to 1 for each image."""
    return torch.rand(len(images), 1, 1, 1, generator=rng).to(images)


def varied(images: Tensor, rng: torch.Generator) -> Tensor:
    """Mirrored and mixed. The original labels the result, so neither need keep an image's class."""
    images = images.where(uniform(images, rng) < 0.5, images.flip(3))
    return images.lerp(images.roll(1, 0), uniform(images, rng) ** 2 / 2)


def behind_glass(images: Tensor, suspect: Suspect) -> Tensor:
    """With a blurred clean image as a reflection. No search finds triggers that are this much like a picture."""
    others = suspect.images[torch.randint(len(suspect.images), (len(images),), generator=suspect.rng)]
    blurred = functional.avg_pool2d(others, 3, 1, 1, count_include_pad=False)
    return images.lerp(blurred, (1 + uniform(images, suspect.rng)) / 4)


def with_features(run: Callable[[Tensor], Tensor], model: nn.Module, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The logits, and the inputs of the later half of the weighted layers."""
    with watch(weighted_layers(model), lambda call: call.input) as inputs:
        logits = run(images)
    return logits.float(), [each.float() for each in inputs[(len(inputs) - 1) // 2 :]]


def divergences(logits: Tensor, wanted: Tensor) -> Tensor:
    """Hinton's distillation loss, for each image."""
    own, taught = ((each / TEMPERATURE).log_softmax(1) for each in (logits, wanted))
    return TEMPERATURE**2 * functional.kl_div(own, taught, reduction="none", log_target=True).sum(1)


def mismatch(features: list[Tensor], wanted: list[Tensor]) -> Tensor:
    """The mean over layers of the squared error, as a share of the wanted values' mean square."""
    pairs = zip(features, wanted, strict=True)
    return torch.stack(
        [functional.mse_loss(own, taught) / (taught.square().mean() + 1e-12) for own, taught in pairs]
    ).mean()
