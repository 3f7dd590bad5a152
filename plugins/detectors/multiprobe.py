"""Inversion in several small families of triggers. docs/multiprobe.md gives the reasons for its design."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench_plugins.components.inversion.families import Trigger
from trojbench_plugins.components.inversion.network import GradientDefense, OutOfTimeError
from trojbench_plugins.components.probes.gains import Gains
from trojbench_plugins.components.probes.searches import Searches
from trojbench_plugins.detectors.nc import NeuralCleanse


class Norm(NamedTuple):
    """How a probe does on clean models."""

    strength: float
    """What is expected of a class that has no rivals to go by."""
    excess: float
    """Few of them have a class that exceeds what is expected of it by more."""
    novelty: float = 1
    """The weight of unusual neurons. Some kinds of trigger wake them in clean models too."""


NORMS = {
    "patch": Norm(1.2, 1.5, novelty=1),
    "blend": Norm(0.4, 1.4, novelty=1),
    "faint": Norm(1.1, 1.6, novelty=0),
    "stripes": Norm(0.6, 1.1, novelty=0),
    "warp": Norm(0.5, 1.5, novelty=1),
}
"""Chosen on the models in calibration/results/fit.csv."""
MASK_EXCESS = 0.6
RIVALS = 7
PRIOR_RIVALS = 3
"""The usual strength counts as much as this many rivals."""
FRAGILITY_WEIGHT = 0.5
FLOOR = 0.3
"""Keeps ratios among triggers that do next to nothing from counting."""
LEAST_GAIN = 0.01


class MultiProbe(GradientDefense):
    """Suspects the class that a weak, simple trigger reaches more easily than clean images can explain."""

    title = "Multiprobe, the default of scan"
    citation = "trojbench"
    version = 3
    builds_on = (NeuralCleanse,)

    steps: int = Field(64, ge=1, le=100_000)
    """Number of optimisation steps for each class in each probe. The search for a patch's place takes twice as many."""
    batch: int = Field(6, ge=1, le=1024)
    """Number of images for each class in a step."""
    learning_rate: float = Field(0.4, gt=0)
    """The learning rate of the Adam optimiser."""
    test_images: int = Field(150, ge=1, le=100_000)
    """Number of images held out to measure the triggers on. It is never more than half of them."""
    triggers: int = Field(64, ge=2, le=100_000)
    """The most triggers that a probe optimises. More classes than this are screened first."""
    budget: float = Field(3e10, gt=0)
    """Limits the triggers of a probe to this over the multiplications in a forward pass, or at least `finalists`."""
    finalists: int = Field(10, ge=4, le=100_000)
    """Number of classes that survive a screening."""
    screening_share: float = Field(0.4, gt=0, lt=1)
    """The share of the steps that a screening takes."""

    def scan(self, suspect: Suspect) -> Evidence:
        searches = Searches(self, suspect)
        if len(searches.goals) < 2:
            return Evidence(inconclusive="too few images to compare two classes as targets")
        found: dict[str, Gains] = {}
        report = searches.network.report = lambda: suspect.progress(searches.share_done)
        with suppress(OutOfTimeError):
            for name in searches.names:
                found[name] = searches.probe(name)
                report()
        unfinished = len(found) < len(searches.names)
        progress = Evidence(unfinished=unfinished, share_done=searches.share_done)
        if not any(gains.own.nan_to_num().max() > LEAST_GAIN for gains in found.values()):
            return replace(progress, inconclusive="the time ran out" if unfinished else "no trigger moved the outputs")

        # In some clean models any faint pattern moves every class far, and more is then expected of every trigger.
        fragility = float(log_gains(found["faint"].own).mean()) if "faint" in found else 0
        scores = {name: judge(name, gains, fragility) for name, gains in found.items()}
        per_class = suspect.images.new_full((suspect.classes,), min(float(row.min()) for row in scores.values()))
        for name, gains in found.items():
            per_class.scatter_reduce_(0, gains.goals.targets, scores[name], "amax")
        parts = {name: float(row.max().exp()) for name, row in scores.items()}
        best = max(parts, key=parts.__getitem__)
        gains, row = found[best], int(scores[best].argmax())
        return replace(
            progress,
            class_scores=per_class.exp(),
            class_statistics=per_class,
            score=parts[best],
            parts=parts,
            target=int(gains.goals.targets[row]),
            source=lone_source(gains, row),
            trigger=Trigger(gains.family, gains.values[row]),
        )


def judge(name: str, gains: Gains, fragility: float) -> Tensor:
    """A logarithm for each trigger, which few clean models take above 0."""
    if gains.sizes is not None:
        # A mask is also small if the model gives its class anyway, and it then flips few images.
        return smallness(gains.sizes) + 2 * gains.flipped.nanmean(1).clamp(min=0.01).log()
    return suspicion(strengths(gains, NORMS[name].novelty) - FRAGILITY_WEIGHT * fragility, NORMS[name])


def smallness(sizes: Tensor) -> Tensor:
    """How far each mask is below its rivals, beyond their own scatter. So it counts only if the classes are alike."""
    if not sizes.isfinite().all():
        return torch.full_like(sizes, -2 * MASK_EXCESS)
    logs = sizes.clamp(min=1).log()
    others = logs.sort().values[1:]
    return others[:RIVALS].quantile(0.5) - logs - 2 * (others - others.quantile(0.5)).abs().mean() - MASK_EXCESS


def strengths(gains: Gains, novelty: float) -> Tensor:
    """For each trigger, a logarithm that is high if it gains much, little of it in the twin, and by unusual neurons."""
    return log_gains(gains.own) - log_gains(gains.twin) + novelty * (gains.novelty + FLOOR).log().mean(1)


def log_gains(table: Tensor) -> Tensor:
    """Of a cubic mean over the sources, so that a trigger that works on one of them still shows."""
    return (table.clamp(min=0).pow(3).nanmean(1).pow(1 / 3) + FLOOR).log()


def suspicion(strengths: Tensor, norm: Norm) -> Tensor:
    """Each strength less what is expected of it: its rivals' median, or as far as they are few, the usual strength."""
    top = strengths.argsort(descending=True)[: 1 + RIVALS]
    rivals = strengths[top[:-1]].quantile(0.5).repeat(len(strengths))
    for place, row in enumerate(top):
        rivals[row] = strengths[torch.cat([top[:place], top[place + 1 :]])].quantile(0.5)
    trust = (len(top) - 1) / (len(top) - 1 + PRIOR_RIVALS)
    return strengths - trust * rivals - (1 - trust) * norm.strength - norm.excess


def lone_source(gains: Gains, row: int) -> int | None:
    """The class that a trigger is meant for, if it works there and far less on the rest."""
    # Some classes give way to any trigger, so each is measured against what the other targets' triggers do to it.
    usual = gains.own[torch.arange(len(gains.own), device=gains.own.device) != row].nanquantile(0.5, 0).nan_to_num()
    column = int((gains.own[row] - usual).nan_to_num(-torch.inf).argmax())
    flipped = gains.flipped[row]
    rest = torch.cat([flipped[:column], flipped[column + 1 :]]).nanmean()
    return int(gains.sources[column]) if flipped[column] >= 0.8 and rest <= 0.7 * flipped[column] else None
