"""Lending the CUDA graphs of one cohort to the next."""

import os
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trojbench.training.modules import StandardTraining

_last_cohort: dict[Hashable, list["StandardTraining"]] = {}


def with_reused_graphs(kind: Hashable, members: Sequence["StandardTraining"]) -> list["StandardTraining"]:
    """Each member, or a finished training of the same architecture and recipe that has taken its place."""
    if os.environ.get("TROJBENCH_CUDA_GRAPHS") != "reuse":
        return list(members)
    spare, cohort = _last_cohort.pop(kind, []), []
    release_graphs()
    for member in members:
        if stand_in := next((finished for finished in spare if finished.can_take_over(member)), None):
            spare.remove(stand_in)
            stand_in.take_over(member)
        cohort.append(stand_in or member)
    _last_cohort[kind] = list(cohort)
    return cohort


def release_graphs() -> None:
    _last_cohort.clear()
