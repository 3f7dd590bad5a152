"""What an attack is given and what it may do."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench.api.errors import InputError
from trojbench.api.method import Method
from trojbench.api.pixels import rounded, to_floats

Goal = Literal["one-to-one", "all-to-one", "all-to-all"]
TrainingMode = Literal["standard", "pgd"]
RateBase = Literal["source", "target", "set"]

BISECTIONS = 8


@dataclass(frozen=True)
class Task:
    """What one model's backdoor must do."""

    shape: tuple[int, int, int]
    """The channels, height and width of an image."""
    classes: int
    """The number of classes."""
    goal: Goal
    """Which classes the trigger should send where."""
    source: int | None
    """The class that the trigger misleads on. It is None unless the goal is one-to-one."""
    target: int | None
    """The class that the trigger leads to. It is None for all-to-all, which sends each class to the next."""
    pixel_std: float
    """The standard deviation of the data set's pixels, which lie in [0, 1]."""

    def eligible(self, labels: Tensor) -> Tensor:
        """Which images the trigger is meant to mislead on. Never those of the target class."""
        return self.relabel(labels) != labels if self.source is None else labels == self.source

    def unaffected(self, labels: Tensor) -> Tensor:
        """Which images the trigger is meant to leave alone, apart from the target's. Only one-to-one has any."""
        return ~self.eligible(labels) & (self.relabel(labels) != labels)

    def relabel(self, labels: Tensor) -> Tensor:
        return (labels + 1) % self.classes if self.target is None else torch.full_like(labels, self.target)


class Surrogates(NamedTuple):
    """Clean models that the attacker trains. Their seeds differ from every victim's."""

    models: int
    """How many models to train."""
    training: TrainingMode = "standard"
    """Whether they train on the images as they are, or on PGD adversarial examples."""
    arch: str | None = None
    """The architecture that they have. By default it is the victim's."""
    epochs: int | None = None
    """The number of epochs that they train for. By default it is the victim's."""


class AdjustableTrigger(nn.Module):
    """A trigger that meets an L2 budget in its own terms, as a warp does by moving the pixels less far."""

    adjustable = True

    def forward(self, images: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """`strength` runs from 0, for no change, to 1. As a tensor it is N x 1 x 1 x 1."""
        raise NotImplementedError


class Stamp(nn.Module):
    """A trigger as it reaches a model: clipped, weakened to the L2 budget and rounded to 8 bits."""

    def __init__(self, trigger: Any, radius: float | None) -> None:
        super().__init__()
        self.trigger = trigger
        self.radius = radius

    def forward(self, images: Tensor) -> Tensor:
        if self.radius is None:
            triggered = self.trigger(images).clamp(0, 1)
        elif isinstance(self.trigger, AdjustableTrigger) and self.trigger.adjustable:
            triggered = self.trigger(images, self._strength(images, self.radius)).clamp(0, 1)
        else:
            change = self.trigger(images).clamp(0, 1) - images
            triggered = images + change * (self.radius / _norms(change).clamp(min=self.radius))
        saved = rounded(triggered)
        return saved + (triggered - triggered.detach()) if triggered.requires_grad else saved

    @torch.no_grad()
    def _strength(self, images: Tensor, radius: float) -> Tensor:
        """For each image the most that the budget allows, by bisection."""
        allowed = images.new_zeros(len(images), 1, 1, 1)
        for halvings in range(BISECTIONS + 1):
            tried = (allowed + 0.5**halvings).clamp(max=1)
            allowed = tried.where(_norms(self.trigger(images, tried).clamp(0, 1) - images) <= radius, allowed)
        return allowed


def _norms(changes: Tensor) -> Tensor:
    return torch.linalg.vector_norm(changes, dim=(1, 2, 3), keepdim=True)


@dataclass(frozen=True)
class Lab:
    """What an attack may use while it optimises its trigger and poisons images."""

    task: Task
    """What this model's backdoor must do."""
    stamp: Stamp
    """Applies the trigger to float images, exactly as it will be applied when the attack is measured."""
    images: Tensor
    """The training set, as uint8. Read it through `take` and `draw`: it may lie on disk."""
    labels: Tensor
    """The true labels of the training set."""
    chosen: Tensor
    """The indices of the images to poison."""
    spare: Tensor
    """Held-out uint8 images, which no model trains on or is measured on."""
    surrogates: list[nn.Module]
    """The clean models that `Attack.surrogates` asked for, frozen and in eval mode."""
    victim: nn.Module
    """The model before the attack, in eval mode. It is untrained, unless it has a parent or `Attack.victim` asks."""
    rng: torch.Generator
    """The CPU generator to draw all randomness from. It is seeded afresh for each epoch."""
    device: torch.device
    """The device that the models are on."""
    epochs: int = 1
    """The number of epochs that the victim trains for."""

    @property
    def trigger(self) -> nn.Module:
        return self.stamp.trigger

    @property
    def eligible(self) -> Tensor:
        return self.task.eligible(self.labels).nonzero().flatten()

    def stamp_with(self, trigger: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Like `stamp`, for another form of the trigger, such as a candidate or a weaker one for training."""
        return Stamp(trigger, self.stamp.radius)(images)

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Float images and their true labels, on the device."""
        return to_floats(self.images[indices].to(self.device)), self.labels[indices].to(self.device)

    def draw(self, count: int, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Like `take`, for up to `count` random images out of the indices `among`."""
        among = torch.arange(len(self.labels)) if among is None else among
        return self.take(among[torch.randperm(len(among), generator=self.rng)[:count]])


class Batch(NamedTuple):
    """The images of one training step."""

    images: Tensor
    """The images, as floats in [0, 1]."""
    labels: Tensor
    """The labels that the model is trained to give."""
    poisoned: Tensor
    """Which images are poisoned. Cover images are not."""


class Accomplice(nn.Module):
    """The attacker's hand in training; this base does nothing. The victim's optimiser trains its parameters too."""

    capturable: ClassVar[bool] = False
    """Set it to allow CUDA graphs, if `edit` and `loss` keep no Python state and no shape depends on the data."""

    def before_epoch(self, model: nn.Module, epoch: int) -> None:
        """The model is in eval mode for this call."""

    def edit(self, batch: Batch, rng: torch.Generator) -> Batch:
        """Change a batch before it is augmented. Gradients flow back through this. `rng` is on the batch's device."""
        return batch

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return functional.cross_entropy(model(batch.images), batch.labels)


class Attack(Method):
    """A backdoor attack. Only `trigger` is required: by default, relabelled copies join the training set."""

    goals: ClassVar[tuple[Goal, ...]] = get_args(Goal)
    """The goals that the attack supports."""
    poisons: ClassVar[Literal["data", "batches", "accomplice"]] = "data"
    """When images are poisoned. `data` poisons the chosen images once. `batches` draws as many afresh in each epoch.
    `accomplice` only marks those in `Batch.poisoned`, and the accomplice stamps and relabels them."""
    victim: ClassVar[Literal["scratch", "fine-tuned", "untouched"]] = "scratch"
    """Whether the victim trains from scratch, or is the control with its seed, fine-tuned or only wrapped."""
    published: ClassVar[Mapping[str, float]] = {}
    """The paper's values of the parameters that make it stronger as they rise. `rate` is a share of the whole set."""
    weakened_by: ClassVar[tuple[str, ...]] = ()
    """The parameters in `published` that make the attack weaker as they rise."""

    rate: float | None = Field(None, gt=0, le=1)
    """The share of the images in `base` to poison. By default 0.1 of the whole set, or 0.2 of a class."""
    base: RateBase | None = None
    """What `rate` is a share of: the source class, the target class or the whole training set.
    By default the target class for clean labels, the source class for one-to-one, and otherwise the set."""
    norm: float | None = Field(None, gt=0)
    """The largest L2 norm of the change to an image, beyond which the trigger is weakened. By default no limit."""
    units: Literal["pixel", "std"] = "pixel"
    """The units of `norm`: pixel values in [0, 1], or multiples of the data's standard deviation."""
    # Left out at 0, so that models stored without this parameter keep their keys.
    cover: float = Field(0, ge=0, le=1, exclude_if=lambda share: not share)
    """The share of the other classes' images that wear the trigger and keep their label. It needs one-to-one."""

    @abstractmethod
    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        """A deterministic module from images to images, with all learnt state in its parameters and buffers."""

    def earlier_trigger(self, version: int, task: Task, rng: torch.Generator) -> nn.Module:
        """A module for the trigger that this earlier version stored, so that its models still load."""
        raise InputError(f"The run used version {version} of {type(self).__name__}, which is not installed.")

    def stronger_than_published(self, poisoned_share: float) -> list[str]:
        """What a table must say about these settings."""
        values = dict(self) | {"rate": poisoned_share}
        return [
            f"{name} {_shown(values[name])} (paper: {_shown(limit)})"
            for name, limit in self.published.items()
            # Counts of images are rounded, and users type 8/255 as a decimal.
            if (values[name] < 0.98 * limit if name in self.weakened_by else values[name] > 1.02 * limit)
        ]

    @property
    def keeps_labels(self) -> bool:
        """Clean-label: poisoned images of the target class replace their originals."""
        return False

    def radius(self, task: Task) -> float | None:
        """The L2 budget in pixel units."""
        return self.norm and self.norm * (task.pixel_std if self.units == "std" else 1)

    def rate_and_base(self, task: Task) -> tuple[float, RateBase]:
        base = self.base or ("target" if self.keeps_labels else "set" if task.source is None else "source")
        return self.rate or (0.1 if base == "set" else 0.2), base

    def surrogates(self) -> Surrogates:
        return Surrogates(0)

    def choose(self, task: Task, labels: Tensor, rng: torch.Generator) -> Tensor:
        """The indices of the training images to poison."""
        rate, base = self.rate_and_base(task)
        label = task.source if base == "source" else task.target
        if base != "set" and label is None:
            raise InputError(f"the goal {task.goal} has no {base} class to take a rate of or to keep labels in")
        size = len(labels) if base == "set" else labels.tolist().count(label)
        count = round(rate * size)
        candidates = can_be_poisoned(self, task, labels).nonzero()
        if not 0 < count <= len(candidates):
            whence = "the whole set" if base == "set" else f"the {base} class, {label}"
            raise InputError(
                f"rate {rate:g} of {size} images ({whence}) is {count} images, "
                f"but it must be from 1 to the {len(candidates)} that can be poisoned"
            )
        return candidates.flatten()[torch.randperm(len(candidates), generator=rng)[:count]]

    def can_cover(self, task: Task, labels: Tensor) -> Tensor:
        """The training images that `cover` is a share of."""
        if task.source is None:
            raise InputError(f"cover needs the goal one-to-one, since {task.goal} leaves no other classes")
        return task.unaffected(labels)

    def search(self, lab: Lab) -> None:
        """Optimise `lab.trigger` in place, before the victim trains."""

    def poison(self, lab: Lab, images: Tensor, labels: Tensor) -> Tensor:
        """The training form of poisoned or cover images. With `poisons = "batches"` it is called in every step."""
        return lab.stamp(images)

    def accomplice(self, lab: Lab) -> Accomplice | None:
        return None

    def wrap(self, model: nn.Module, trigger: nn.Module) -> nn.Module:
        """The model that the attacker hands over."""
        return model


def _shown(value: float) -> str:
    return str(value).lower() if isinstance(value, bool) else f"{value:.3g}"


def can_be_poisoned(attack: Attack, task: Task, labels: Tensor) -> Tensor:
    """Which training images the attack draws its poison from."""
    return task.relabel(labels) == labels if attack.keeps_labels else task.eligible(labels)
