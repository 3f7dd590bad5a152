"""An analysis of a whole zoo, which unlike a detector may see the ground truth."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trojbench import registry
from trojbench.api.method import versions_built_on
from trojbench.api.study import Subject
from trojbench.harness.job import Context, Job, ModelJob, Result
from trojbench.harness.train import Train
from trojbench.report.page import figure_png

TRIGGERED_IMAGES = 200


class Exhibit(NamedTuple):
    name: str
    poisoned: bool
    model: ModelJob
    trigger_from: ModelJob | None


@dataclass(frozen=True, eq=False)
class Analysis(Job):
    stage = "analysis"

    name: str
    exhibits: tuple[Exhibit, ...]
    seed: int

    def settings(self) -> dict[str, Any]:
        study = registry.load("analyses", self.name)
        code = getattr(study, "version", 1), registry.source_digest(self.name), *versions_built_on(study).items()
        return {
            "name": self.name,
            "code": code,
            "seed": self.seed,
            "models": [exhibit[:2] for exhibit in self.exhibits],
        }

    @property
    def parents(self) -> Sequence[Job]:
        return [job for exhibit in self.exhibits for job in (exhibit.model, exhibit.trigger_from) if job]

    @property
    def subject(self) -> ModelJob:
        return self.exhibits[0].model

    @property
    def passes(self) -> int:
        return 5000 * len(self.exhibits)

    def _subjects(self, context: Context) -> Iterator[Subject]:
        for name, poisoned, model, donor in self.exhibits:
            triggered = None
            if isinstance(donor, Train) and donor.backdoor and (stamp := donor.open(context)[1]):
                images, labels = donor.blueprint.data.split("test")
                rows = donor.backdoor.task().eligible(labels).nonzero().flatten()[:TRIGGERED_IMAGES]
                triggered = stamp(images[rows].to(context.device) / 255)
            yield Subject(name, poisoned, model.suspect(context, self.seed), triggered)

    def run(self, context: Context) -> Result:
        study = registry.load("analyses", self.name)(self._subjects(context), self.seed)
        tables = {name: json.loads(table.to_json(orient="split", index=False)) for name, table in study.tables.items()}
        pictures = {
            str(number): torch.frombuffer(bytearray(figure_png(figure)), dtype=torch.uint8)
            for number, figure in enumerate(study.figures.values())
        }
        return Result({"tables": tables, "captions": list(study.figures), "notes": study.notes}, pictures)
