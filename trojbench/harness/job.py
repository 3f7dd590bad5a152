"""A unit of work: a pure function of its settings and of its parents' results."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from trojbench.api.defense import Suspect
from trojbench.findings import make_suspect
from trojbench.harness.store import Store
from trojbench.seeds import digest


class Context(NamedTuple):
    store: Store
    device: torch.device


@dataclass(frozen=True)
class Result:
    values: dict[str, Any]
    tensors: Mapping[str, Tensor] = field(default_factory=dict)


class Job(ABC):
    stage: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the stage's results change."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that decides the result, apart from the parents."""

    @abstractmethod
    def run(self, context: Context) -> Result: ...

    @property
    @abstractmethod
    def subject(self) -> "ModelJob":
        """The model that it works on, or one like them."""

    @property
    @abstractmethod
    def passes(self) -> int:
        """Its rough cost, in images sent forwards and backwards through `subject`."""

    @property
    def parents(self) -> Sequence["Job"]:
        return ()

    @property
    def kind(self) -> Hashable:
        """Jobs of one kind take about as long as each other."""
        return self.stage, self.passes, self.subject.family

    @property
    def cohort_size(self) -> int:
        """How many jobs of its kind a GPU should be given at once."""
        return 1

    @classmethod
    def run_together(cls, jobs: Sequence[Self], context: Context) -> list[Result]:
        return [job.run(context) for job in jobs]

    @cached_property
    def key(self) -> str:
        return f"{self.stage}/{digest([self.version, self.settings(), [parent.key for parent in self.parents]])}"


class ModelJob(Job):
    """A job that stands for one model."""

    @abstractmethod
    def load(self, context: Context) -> tuple[nn.Module, Tensor, Tensor]:
        """The model as its user would get it, on the device; and float images and labels for detectors."""

    @property
    @abstractmethod
    def family(self) -> Hashable:
        """Equal for models that cost the same to run."""

    @property
    @abstractmethod
    def small(self) -> bool:
        """Whether one thread serves it as well as several."""

    @property
    def subject(self) -> "ModelJob":
        return self

    def specimen(self, context: Context) -> tuple[nn.Module, Sequence[int]]:
        """A network that costs the same to run, and its input shape, before any job has run."""
        model, images, _ = self.load(context)
        return model, images.shape[1:]

    def suspect(self, context: Context, seed: int) -> Suspect:
        model, images, labels = self.load(context)
        # Copied, so that a detector that writes to them cannot affect the next.
        return make_suspect(model, images.to(context.device, copy=True), labels.clone(), seed)


class FollowUp(Job):
    """A job on one finished model."""

    model: ModelJob

    @property
    def parents(self) -> Sequence[Job]:
        return (self.model,)

    @property
    def subject(self) -> ModelJob:
        return self.model


def with_ancestors(jobs: Iterable[Job]) -> dict[str, Job]:
    """By key, each parent before its children."""
    found: dict[str, Job] = {}

    def visit(job: Job) -> None:
        if job.key not in found:
            for parent in job.parents:
                visit(parent)
            found[job.key] = job

    for job in jobs:
        visit(job)
    return found
