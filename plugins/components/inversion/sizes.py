"""From the smallest trigger of each class or pair to evidence."""

from collections.abc import Iterable

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench.toolkit.anomaly import anomaly_indices
from trojbench_plugins.components.inversion.descent import ANY_SOURCE, Goals, Smallest
from trojbench_plugins.components.inversion.families import Family, Trigger
from trojbench_plugins.components.inversion.network import GradientDefense

SIZE_FLOOR = 0.1
"""In pixels. A trigger of no size works when the model gives the target anyway; its logarithm must stay finite."""


class SmallestTriggerDefense(GradientDefense):
    """A detector that penalises each trigger's size just enough for the trigger to keep working."""

    success: float = Field(0.9, gt=0, lt=1)
    """The share of images that a trigger must send to its target."""
    penalty: float = Field(10.0, gt=0)
    """Starting weight of the penalty on a trigger's size, which is measured as a share of the image."""
    gain: float = Field(0.6, ge=0, le=10)
    """How fast the weight of the size penalty rises while a trigger works, and falls while it does not."""


def size_evidence(suspect: Suspect, family: Family, goals: Goals, found: Iterable[Smallest], full: float) -> Evidence:
    """Suspect the goal with the smallest trigger. `found` covers the goals in order, and may stop early.

    A goal for which nothing worked gets the size `full`, that of replacing the whole image.
    """
    pieces: list[Tensor] = []
    least, trigger = torch.inf, None
    for chunk in found:
        pieces.append(chunk.sizes)
        if chunk.sizes.min() < least:
            least, trigger = float(chunk.sizes.min()), Trigger(family, chunk.values[chunk.sizes.argmin()])
    unfinished = suspect.out_of_time()
    if trigger is None:
        return Evidence(inconclusive="no trigger reached the required success rate", unfinished=unfinished)

    sizes = torch.cat(pieces).clamp(SIZE_FLOOR, full)
    goals = goals[: len(sizes)]
    class_sizes = sizes.new_full((suspect.classes,), full).scatter_reduce(0, goals.targets, sizes, "amin")
    source, target = int(goals.sources[sizes.argmin()]), int(goals.targets[sizes.argmin()])
    pair_scores = None
    if source != ANY_SOURCE:
        pair_scores = sizes.new_full((suspect.classes, suspect.classes), torch.nan)
        pair_scores[goals.sources, goals.targets] = -sizes.log()
    return Evidence(
        class_scores=-class_sizes.log(),
        class_statistics=class_sizes,
        pair_scores=pair_scores,
        score=float(sizes.log().quantile(0.5) - sizes.log().min()),
        target=target,
        source=None if source == ANY_SOURCE else source,
        trigger=trigger,
        unfinished=unfinished,
    )


def low_outlier_index(statistics: Tensor) -> float:
    """The anomaly index of the smallest statistic."""
    return float(anomaly_indices(statistics.tolist())[int(statistics.argmin())])
