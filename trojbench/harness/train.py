"""Training one model: a control, a surrogate or a victim."""

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from trojbench.api.attack import Lab, Stamp
from trojbench.data.cache import Data
from trojbench.data.samples import image_budget
from trojbench.errors import InputError
from trojbench.hardware import Precision, use_fastest_layout
from trojbench.harness.backdoor import Backdoor
from trojbench.harness.blueprint import Blueprint
from trojbench.harness.job import Context, Job, ModelJob, Result
from trojbench.models.logits import as_logits
from trojbench.seeds import seed_globals
from trojbench.training.feed import Feed, PoisonedBatches, PoisonedData
from trojbench.training.recipe import Recipe

if TYPE_CHECKING:
    from trojbench.training.modules import StandardTraining

SNAPSHOT_SECONDS = 15
"""An epoch's end is saved for resuming once this long has passed since the last."""
RESIDENT_BYTES = 2**31
"""A larger training set stays memory-mapped, and each batch is copied to the GPU."""


@lru_cache(maxsize=1)
def training_set(data: Data, device: torch.device) -> tuple[Tensor, Tensor]:
    images, labels = data.split("train")
    return images.to(device) if images.nbytes < RESIDENT_BYTES else images, labels


@dataclass(frozen=True, eq=False)
class Train(ModelJob):
    stage = "train"
    version = 2

    blueprint: Blueprint
    recipe: Recipe
    seed: int
    backdoor: Backdoor | None = None
    start: "Train | None" = None
    """The trained model that this one begins as."""
    surrogates: tuple["Train", ...] = ()
    precision: Precision | None = "float32"
    """None for a large model that version 0.1 stored, with no precision in its key or record."""

    def settings(self) -> dict[str, Any]:
        backdoor = self.backdoor and self.backdoor.settings()
        return {
            **self.blueprint.settings(),
            "recipe": self.recipe.model_dump(),
            "seed": self.seed,
            "backdoor": backdoor,
            **({"precision": self.precision} if self.precision and self.has_choice_of_precision else {}),
        }

    @property
    def parents(self) -> Sequence[Job]:
        return (*([self.start] if self.start else []), *self.surrogates)

    @property
    def trains(self) -> bool:
        return self.backdoor is None or self.backdoor.attack.method().victim != "untouched"

    @property
    def has_choice_of_precision(self) -> bool:
        """Small models always train in float32."""
        return not self.small and self.trains

    @property
    def passes(self) -> int:
        return self.recipe.passes(self.blueprint.data.sizes["train"]) if self.trains else 1000

    @property
    def family(self) -> Hashable:
        return self.blueprint

    @property
    def small(self) -> bool:
        return self.blueprint.small

    @property
    def kind(self) -> Hashable:
        return self.stage, self.blueprint, self.recipe, self.backdoor and self.backdoor.attack.label

    @property
    def cohort_size(self) -> int:
        return 16 if self.small else 4

    def run(self, context: Context) -> Result:
        return self.run_together([self], context)[0]

    @classmethod
    def run_together(cls, jobs: Sequence[Self], context: Context) -> list[Result]:
        from trojbench.training.cohort import fit

        started = saved = time.perf_counter()
        members = [job.prepare(context) for job in jobs]

        def save_snapshots() -> None:
            nonlocal saved
            if time.perf_counter() - saved >= SNAPSHOT_SECONDS:
                for job, member in zip(jobs, members, strict=True):
                    if member.epochs_done < job.recipe.epochs:
                        context.store.save_snapshot(job.key, member.snapshot())
                saved = time.perf_counter()

        if jobs[0].trains:
            fit(members, save_snapshots)
        seconds = (time.perf_counter() - started) / len(jobs)
        return [Result({"train_seconds": seconds}, _weights(member)) for member in members]

    def prepare(self, context: Context) -> "StandardTraining":
        from trojbench.training.modules import TRAININGS

        seed_globals("weights", self.seed)
        model = self.start.open(context)[0] if self.start else self.blueprint.build().to(context.device).eval()
        feed = Feed(*training_set(self.blueprint.data, context.device), context.device)
        accomplice, stamp = None, None
        if self.backdoor:
            attack, lab = self.backdoor.attack.method(), self._lab(self.backdoor, model, context)
            attack.search(lab)
            if self.trains and attack.poisons == "data":
                feed = PoisonedData(attack, lab, context.store.unfinished)
            elif self.trains:
                feed = PoisonedBatches(attack, lab)
            accomplice, stamp = attack.accomplice(lab), lab.stamp
        training = TRAININGS[self.recipe.training]
        builtin = not self.blueprint.code
        member = training(model, feed, self.recipe, self.seed, accomplice, stamp, builtin, self.precision)
        if snapshot := context.store.snapshot(self.key):
            member.restore(snapshot)
        return member

    def _lab(self, backdoor: Backdoor, victim: nn.Module, context: Context) -> Lab:
        task, data, device = backdoor.task(), backdoor.data, context.device
        stamp, chosen = backdoor.stamp(task).to(device).eval(), backdoor.chosen(task)
        surrogates = [surrogate.open(context)[0] for surrogate in self.surrogates]
        seed_globals("search", self.seed)
        images, labels = training_set(data, device)
        spare = data.split("spare")[0]
        return Lab(task, stamp, images, labels, chosen, spare, surrogates, victim, torch.default_generator, device)

    def load(self, context: Context) -> tuple[nn.Module, Tensor, Tensor]:
        data = self.blueprint.data
        images, labels = (part[: image_budget(data.shape)] for part in data.split("probe"))
        model = self.open(context)[0]
        if self.blueprint.code:  # A user's network may end in a softmax.
            model = as_logits(model, images[:8].to(context.device) / 255)
        return model, images / 255, labels

    def specimen(self, context: Context) -> tuple[nn.Module, Sequence[int]]:
        return self.blueprint.build().to(context.device), self.blueprint.data.shape

    def open(self, context: Context) -> tuple[nn.Module, Stamp | None]:
        """The model as handed over, and its trigger."""
        tensors, model, stamp = context.store.tensors(self.key), self.blueprint.build(), None
        model.load_state_dict(_under("model.", tensors))
        model.to(context.device)
        use_fastest_layout(model, torch.zeros(2, *self.blueprint.data.shape, device=context.device))
        if self.backdoor:
            stamp = self.backdoor.stamp(self.backdoor.task())
            stamp.load_state_dict(_under("stamp.", tensors))
            stamp.to(context.device).eval().requires_grad_(False)
            model = self.backdoor.attack.method().wrap(model, stamp.trigger).to(context.device)
        return model.eval().requires_grad_(False), stamp


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _weights(member: "StandardTraining") -> dict[str, Tensor]:
    if not torch.stack([parameter.isfinite().all() for parameter in member.model.parameters()]).all():
        raise InputError("training diverged: lower recipe.lr")
    return {name: value.clone() for name, value in member.state_dict().items() if name.startswith(("model.", "stamp."))}
