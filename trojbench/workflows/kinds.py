"""The kinds of defense. A new kind is a row here, with its jobs and its check."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trojbench.api.defense import BaseDefense, Defense, Suspect
from trojbench.api.mitigation import DataFilter, InputFilter, Repair, RobustTraining
from trojbench.stages.detect import Scan
from trojbench.stages.filter import FilterData, FilterInputs
from trojbench.stages.jobs import DefenseJob
from trojbench.stages.repair import RepairModel
from trojbench.stages.retrain import TrainFiltered, TrainRobustly
from trojbench.workflows.checks import detectors, mitigations


class Kind(NamedTuple):
    name: str
    base: type[BaseDefense]
    jobs: Mapping[str, type[DefenseJob]]
    """By the field of a model's record that each fills. `scans`, `mitigations` and `filters` each have a table."""
    answer: Callable[[Any, Suspect], dict[str, Any]]
    """For `trojbench check`: runs the defense on a toy model, and returns what two such runs must agree on."""


KINDS = (
    Kind("detector", Defense, {"scans": Scan}, detectors.answer),
    Kind("repair", Repair, {"mitigations": RepairModel}, mitigations.repair),
    Kind("input-filter", InputFilter, {"filters": FilterInputs}, mitigations.input_filter),
    Kind("data-filter", DataFilter, {"filters": FilterData, "mitigations": TrainFiltered}, mitigations.data_filter),
    Kind("robust-training", RobustTraining, {"mitigations": TrainRobustly}, mitigations.robust_training),
)


def kind_of(defense: type[BaseDefense]) -> Kind:
    return next(kind for kind in KINDS if issubclass(defense, kind.base))
