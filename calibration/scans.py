"""Scanning a model of the suite exactly as `trojbench scan` does."""

import math
from dataclasses import dataclass
from typing import Any

from calibration.training import OrdinaryModel
from trojbench import Defense
from trojbench.api.method import identity
from trojbench.harness.job import Context, FollowUp, Result
from trojbench.scanning.detector import Detector
from trojbench.scanning.inspection import inspect_model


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
        result = inspect_model(*self.model.load(context), detector, deadline=math.inf, seed=0)
        values = {
            "kind": result.kind,
            "score": result.score,
            "predicted_target": result.candidate,
            "predicted_source": result.source,
            "reason": result.reason if result.score is None else None,
        }
        return Result(values | result.parts)
