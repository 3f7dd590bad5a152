"""The check of a detector."""

from typing import Any

import numpy as np
import torch

from trojbench.api.defense import Defense, Suspect, ZooDefense
from trojbench.stages.findings import examine
from trojbench.toolkit.seeds import seed_globals
from trojbench.workflows.checks.common import require, toy_suspect


def answer(defense: Defense, suspect: Suspect) -> dict[str, Any]:
    shape: Any = tuple(suspect.images.shape[1:])
    labels = np.arange(8) % 2 == 1
    if isinstance(defense, ZooDefense):
        seed_globals("fit")
        learnt = defense.learn([toy_suspect(shape, seed) for seed in range(1, 5)], torch.from_numpy(labels[:4]))
        return {"score": float(defense.judge(learnt, suspect)), **learnt}
    finding = examine(defense, suspect)
    require("finite" not in (finding.inconclusive or ""), str(finding.inconclusive))
    found: dict[str, Any] = {"score": finding.score, "classes": finding.class_scores, **finding.features}
    if finding.trigger:
        require(finding.trigger(suspect.images).shape == suspect.images.shape, "its trigger changes the shape")
    if finding.features:
        others = [examine(defense, toy_suspect(shape, seed)).features for seed in range(1, 8)]
        rows = [torch.cat(list(features.values())) for features in (finding.features, *others)]
        require(len({len(row) for row in rows}) == 1, "its features differ in length between models")
        seed_globals("fit")
        found["learnt"] = defense.fit(np.stack(rows), labels)(np.stack(rows))
        require(np.shape(found["learnt"]) == (8,), "its scorer must give one score a row")
    return found
