"""An analysis of a whole zoo, which unlike a detector may see the ground truth."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trojbench.api.method import versions_built_on
from trojbench.api.study import Subject
from trojbench.config import registry
from trojbench.engine.job import Context, Job, Result
from trojbench.stages.jobs import ModelJob, Stage
from trojbench.stages.train import Train
from trojbench.toolkit.pictures import figure_files

TRIGGERED_IMAGES = 200


class AnalysedModel(NamedTuple):
    name: str
    poisoned: bool
    model: ModelJob
    trigger_from: ModelJob | None


@dataclass(frozen=True, eq=False)
class Analysis(Stage):
    stage = "analysis"
    version = 2

    name: str
    models: tuple[AnalysedModel, ...]
    seed: int

    def settings(self) -> dict[str, Any]:
        study = registry.load("analyses", self.name)
        code = getattr(study, "version", 1), registry.source_digest(self.name), *versions_built_on(study).items()
        return {
            "name": self.name,
            "code": code,
            "seed": self.seed,
            "models": [analysed[:2] for analysed in self.models],
        }

    @property
    def parents(self) -> Sequence[Job]:
        return [job for analysed in self.models for job in (analysed.model, analysed.trigger_from) if job]

    @property
    def passes(self) -> int:
        return 5000 * len(self.models)

    def _subjects(self, context: Context) -> Iterator[Subject]:
        for name, poisoned, model, trigger_from in self.models:
            triggered = None
            if isinstance(trigger_from, Train) and trigger_from.backdoor and (stamp := trigger_from.open(context)[1]):
                images, labels = trigger_from.data.split("test")
                rows = trigger_from.backdoor.task().eligible(labels).nonzero().flatten()[:TRIGGERED_IMAGES]
                triggered = stamp(images[rows].to(context.device) / 255)
            yield Subject(name, poisoned, model.suspect(context, self.seed), triggered)

    def run(self, context: Context) -> Result:
        study = registry.load("analyses", self.name)(self._subjects(context), self.seed)
        tables = {name: json.loads(table.to_json(orient="split", index=False)) for name, table in study.tables.items()}
        pictures = {
            f"{number}.{suffix}": torch.frombuffer(bytearray(content), dtype=torch.uint8)
            for number, figure in enumerate(study.figures.values())
            for suffix, content in figure_files(figure).items()
        }
        return Result({"tables": tables, "captions": list(study.figures), "notes": study.notes}, pictures)
