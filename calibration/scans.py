"""Scanning a model of the suite exactly as `trojbench scan` does."""

import math
from dataclasses import dataclass
from typing import Any

from calibration.training import OrdinaryModel
from trojbench import Defense
from trojbench.api.method import identity
from trojbench.engine.job import Context, Result
from trojbench.stages.jobs import FollowUp
from trojbench.workflows.scanning.detector import Detector
from trojbench.workflows.scanning.inspection import inspect_model, sample


@dataclass(frozen=True, eq=False)
class Inspection(FollowUp):
    stage = "inspection"

    model: OrdinaryModel
    name: str
    defense: Defense

    def settings(self) -> dict[str, Any]:
        return {"defense": [self.name, identity(self.defense)], "images": self.model.problem.plan.clean_images}

    @property
    def passes(self) -> int:
        return 4000 * self.model.problem.plan.classes

    def run(self, context: Context) -> Result:
        detector = Detector(self.name, self.defense, threshold="it is yet to be set")
        model, images, labels = self.model.load(context)
        result = inspect_model(model, *sample(model, images, labels), detector, deadline=math.inf, seed=0)
        values = {
            "kind": result.kind,
            "score": result.score,
            "predicted_target": result.candidate,
            "predicted_source": result.source,
            "reason": result.reason if result.score is None else None,
        }
        return Result(values | result.parts)
