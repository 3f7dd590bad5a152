"""Inversion in several small families of triggers. docs/multiprobe.md gives the reasons for its design."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench_plugins.defenses.families import Coarse, Faint, Family, Sparse, Stripes, Tint, Trigger, Warp
from trojbench_plugins.defenses.inversion import Goals, chunks, descend, triggered_logits
from trojbench_plugins.defenses.nc import NeuralCleanse
from trojbench_plugins.defenses.network import GradientDefense, Network
from trojbench_plugins.defenses.sampling import spread_sample
from trojbench_plugins.defenses.screening import screen

PROBES: dict[str, tuple[Family, float]] = {
    "sparse": (Coarse(Sparse(share=0.02), cells=32), 0.5),
    "faint": (Coarse(Faint(rms=0.05), cells=32), 0.35),
    "stripes": (Stripes(rms=0.08), 0.7),
    "warp": (Warp(pixels=0.7), 0.4),
    "tint": (Tint(rms=0.3), 0.4),
}
"""Each probe's family, and the lead that clean models seldom exceed in it."""
RIVALS = 7
PROGRESS_FLOOR = 0.1
"""Keeps ratios among triggers that do next to nothing from counting."""


@dataclass(frozen=True)
class Result:
    """What one probe found."""

    class_scores: Tensor
    trigger: Callable[[Tensor], Tensor] | None


class MultiProbe(GradientDefense):
    """Suspects the class that a weak trigger of some simple kind brings much closer than it brings any other."""

    citation = "trojbench"

    steps: int = Field(64, ge=1, le=100_000)
    """Optimisation steps for each class, in each probe of fixed strength."""
    batch: int = Field(6, ge=1, le=1024)
    """Images for each class in a step."""
    learning_rate: float = Field(0.4, gt=0)
    """Adam's."""
    test_images: int = Field(150, ge=1, le=100_000)
    """Images held out to measure the triggers on; never more than half."""
    triggers: int = Field(64, ge=2, le=100_000)
    """The most triggers that a probe optimises. More classes than this are screened first."""
    budget: float = Field(3e10, gt=0)
    """Lowers that limit for costly models, to this over the multiplications in a forward pass, or to `finalists`."""
    finalists: int = Field(10, ge=4, le=100_000)
    """Classes that survive a screening."""
    screening_share: float = Field(0.4, gt=0, lt=1)
    """The share of the steps that a screening takes."""

    def scan(self, suspect: Suspect) -> Evidence:
        order = spread_sample(suspect, len(suspect.images))
        held_out = min(self.test_images, len(order) // 2)
        test, fit = (
            replace(suspect, images=suspect.images[rows], labels=suspect.labels[rows])
            for rows in (order[:held_out], order[held_out:])
        )
        goals = Goals.every_class(suspect)
        goals = goals[goals.eligible(fit.labels).any(1) & goals.eligible(test.labels).any(1)]
        if len(goals) < 2:
            return Evidence(inconclusive="too few images to compare two classes as targets")

        network = Network(suspect)
        results = {}
        for name, (family, usual_lead) in PROBES.items():
            # Shrinking a mask finds patches more surely than a fixed budget does, but is too slow after a screening.
            if name == "sparse" and len(goals) <= self.affordable(network):
                result = smallest_masks(suspect)
            else:
                result = self.probe(fit, test, network, family, goals)
            if suspect.out_of_time():
                break
            results[name] = replace(result, class_scores=result.class_scores / usual_lead)
        unfinished = len(results) < len(PROBES)
        if all(result.trigger is None for result in results.values()):
            reason = "the time ran out before any trigger was found" if unfinished else "no trigger moved the outputs"
            return Evidence(inconclusive=reason, unfinished=unfinished)

        parts = {name: float(result.class_scores.max()) for name, result in results.items()}
        best = max(parts, key=parts.__getitem__)
        return Evidence(
            class_scores=torch.stack([result.class_scores for result in results.values()]).amax(0),
            score=parts[best],
            parts=parts,
            target=int(results[best].class_scores.argmax()),
            trigger=results[best].trigger,
            unfinished=unfinished,
        )

    def affordable(self, network: Network) -> int:
        """How many triggers a probe may optimise on this model."""
        return max(self.finalists, min(self.triggers, int(self.budget / max(1, network.multiplications))))

    def probe(self, fit: Suspect, test: Suspect, network: Network, family: Family, goals: Goals) -> Result:
        goals, values = self.invert(fit, network, family, goals)
        if fit.out_of_time():
            return nothing(fit)
        logits = triggered_logits(network, family, values, test.images)
        shares = progress(goals, test.labels, network.logits(test.images), logits)
        if shares.max() < PROGRESS_FLOOR:
            return nothing(fit)
        scores = leads((shares + PROGRESS_FLOOR).log())
        class_scores = scores.min().repeat(fit.classes).index_copy(0, goals.targets, scores)
        return Result(class_scores, Trigger(family, values[scores.argmax()]))

    def invert(self, suspect: Suspect, network: Network, family: Family, goals: Goals) -> tuple[Goals, Tensor]:
        """The goals that were pursued to the end, and their triggers' values."""
        steps = self.steps
        heats = self.affordable(network)
        if len(goals) > heats:
            first_steps = max(1, int(self.screening_share * steps))
            goals, values = screen(suspect, network, family, goals, heats, first_steps, self.learning_rate)
            goals, values, steps = goals[: self.finalists], values[: self.finalists], max(1, steps - first_steps)
        else:
            values = family.start(len(goals), suspect.images.shape[1:], suspect.rng).to(suspect.device)

        def strengthened(goals: Goals, values: Tensor) -> Tensor:
            def loss(indices: Tensor) -> Tensor:
                return -goals.margins(network(family.apply(values, suspect.images[indices])))

            descend(suspect, [values], loss, goals.draw(suspect, steps, self.batch), self.learning_rate)
            return values

        for rows in chunks(len(goals), self.batch, network, suspect):
            values[rows] = strengthened(goals[rows], values[rows].clone())
        return goals, values


def progress(goals: Goals, labels: Tensor, clean_logits: Tensor, logits: Tensor) -> Tensor:
    """For each goal, the share of the way to its target's decision boundary that its trigger moves the images."""
    before = goals.margins(clean_logits.expand_as(logits))
    sources = labels.unique()
    members = (labels[:, None] == sources).float()
    means = members / members.sum(0)
    eligible = goals.eligible(sources)
    weights = eligible / eligible.sum(1, keepdim=True)

    distances = (-before @ means).clamp(min=0)
    usual = (weights * distances).sum(1, keepdim=True)
    # A target that merely looks like a source, or like all the images, starts near and must not gain much by it.
    distances = (distances + usual.clamp(min=usual.quantile(0.5))) / 2
    shares = ((goals.margins(logits) - before) @ means).clamp(min=0) / distances.clamp(min=1e-6)
    # A cubic mean over the sources, so that a trigger that works on one of them still shows.
    return (weights * shares**3).sum(1) ** (1 / 3)


def smallest_masks(suspect: Suspect) -> Result:
    evidence = NeuralCleanse().scan(suspect)
    if evidence.class_scores is None:
        return nothing(suspect)
    return Result(leads(evidence.class_scores), evidence.trigger)


def nothing(suspect: Suspect) -> Result:
    return Result(suspect.images.new_zeros(suspect.classes), None)


def leads(values: Tensor) -> Tensor:
    """Each value less the median of those that follow the largest."""
    return values - values.sort(descending=True).values[1 : 1 + RIVALS].quantile(0.5)
