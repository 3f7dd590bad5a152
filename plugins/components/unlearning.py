"""The triggers that a repair unlearns, and how often it rehearses each."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trojbench import Suspect
from trojbench_plugins.components.inversion.descent import Goals
from trojbench_plugins.components.inversion.families import Faint, Patch, Smooth, Trigger, Veil, Warp
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.probes.searches import Searches
from trojbench_plugins.components.progress import Progress
from trojbench_plugins.detectors.multiprobe import MultiProbe, log_gains

FAMILIES = {
    "warp": Warp(pixels=1, knots=8),
    "smooth": Smooth(Faint(rms=0.06), cells=6),
    "veil": Smooth(Veil(rms=0.12, opacity=0.35), cells=16),
}
"""In addition to `multiprobe`'s, or in their place."""
SCREENED_STRIPE_IMAGES = 4
REPEATS = 5
"""Searches in each later round."""
LEAST_SCATTER = 0.1
USUAL_EXCESS, CLEAR_EXCESS = 1, 2.5
"""Of a log gain over its search's median, in units of their scatter. The weight rises to 1 between them."""
LEAST_WEIGHT = 0.05


class Candidate(NamedTuple):
    trigger: Trigger
    goal: Goals
    search: str
    weight: float


class LikelyTriggers:
    """From `multiprobe`'s searches, made shorter, and some for smooth triggers."""

    def __init__(self, suspect: Suspect, steps: int, kept: int, progress: Progress) -> None:
        settings = MultiProbe(steps=steps, batch=4, test_images=40, finalists=4, budget=1e10)
        self.searches = searches = Searches(settings, suspect)
        searches.families |= FAMILIES
        if searches.screened:
            searches.stripe_images = SCREENED_STRIPE_IMAGES
        self.candidates: list[Candidate] = []
        for done, name in enumerate(searches.names if len(searches.goals) else (), 1):
            found = searches.probe(name)
            gains = log_gains(found.own)
            weights = standing_out(gains).tolist()
            for row in gains.argsort(descending=True)[:kept].tolist():
                trigger = Trigger(found.family, found.values[row])
                self.candidates.append(Candidate(trigger, found.goals[row : row + 1], name, weights[row]))
            progress(done / len(searches.names))
        self.repeatable = [each for each in self.candidates if each.search in ("patch", *searches.families)]

    def search_again(self, model: nn.Module) -> None:
        """Add what now reaches the likeliest targets. A search finds only part of a trigger at a time."""
        searches, fit = self.searches, self.searches.fit
        network = Network(replace(fit, model=model))
        for earlier in _drawn(self.repeatable, REPEATS, fit.rng):
            family = earlier.trigger.family
            if earlier.search == "patch":
                # From a plain colour and only briefly: a long search ends at a busy pattern, whatever was planted.
                start, steps = Patch.plain(earlier.trigger.values, fit.rng), searches.patch_steps
            else:
                start, steps = family.start(1, fit.images.shape[1:], fit.rng).to(fit.device), searches.settings.steps
            (values,) = searches.strengthened(fit, family, earlier.goal, start, steps, network)
            self.candidates.append(earlier._replace(trigger=Trigger(family, values)))

    def draw(self, count: int, rng: torch.Generator) -> list[Trigger]:
        return [each.trigger for each in _drawn(self.candidates, count, rng)]


def _drawn(candidates: list[Candidate], count: int, rng: torch.Generator) -> list[Candidate]:
    if not (count and candidates):
        return []
    weights = torch.tensor([each.weight for each in candidates])
    return [candidates[row] for row in torch.multinomial(weights, count, replacement=True, generator=rng)]


def standing_out(gains: Tensor) -> Tensor:
    """A weight for each trigger of a search. Unlearning what reaches every class alike mostly costs accuracy."""
    excess = gains - gains.median()
    excess = excess / (excess.abs().median() + LEAST_SCATTER)
    return ((excess - USUAL_EXCESS) / (CLEAR_EXCESS - USUAL_EXCESS)).clamp(min=0).square().clamp(LEAST_WEIGHT, 1)
