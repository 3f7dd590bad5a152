"""multiprobe's searches: for each class, the strongest trigger of each family."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trojbench import Suspect
from trojbench.toolkit.seeds import generator
from trojbench_plugins.components.inversion import screening
from trojbench_plugins.components.inversion.descent import Goals, chunks, descend, triggered_logits
from trojbench_plugins.components.inversion.families import (
    MASKED,
    Blend,
    Coarse,
    Faint,
    Family,
    Patch,
    Sparse,
    Stripes,
    Warp,
)
from trojbench_plugins.components.inversion.network import MeteredNetwork, Network
from trojbench_plugins.components.inversion.screening import all_margins
from trojbench_plugins.components.probes.gains import Gains, TriggerMeter
from trojbench_plugins.components.sampling import spread_sample
from trojbench_plugins.detectors.nc import NeuralCleanse

if TYPE_CHECKING:
    from trojbench_plugins.detectors.multiprobe import MultiProbe

PATCH, SPARSE, STRIPES = Patch(), Sparse(share=0.02), Stripes(rms=0.06)
STRIPE_IMAGES = 16
FEWEST_MASKS = 8
"""With fewer classes, their masks cannot show that the classes are alike."""
VARIATIONS_A_TRIGGER, MOST_VARIATIONS = 24, 1536


class Searches:
    def __init__(self, settings: MultiProbe, suspect: Suspect) -> None:
        self.settings, self.suspect = settings, suspect
        order = spread_sample(suspect, len(suspect.images))
        self.held_out, searched = order.tensor_split([min(settings.test_images, len(order) // 2)])
        self.fit = replace(suspect, images=suspect.images[searched], labels=suspect.labels[searched])
        goals = Goals.every_class(suspect)
        self.goals = goals[
            goals.eligible(self.fit.labels).any(1) & goals.eligible(suspect.labels[self.held_out]).any(1)
        ]
        self.seed = int(torch.randint(2**31, (), generator=suspect.rng))
        self._patch_fit = self._seeded("patch")
        self.network = MeteredNetwork(suspect)
        within_budget = int(settings.budget / max(1, self.network.multiplications))
        self.most_triggers = max(settings.finalists, min(settings.triggers, within_budget))
        self.variations = min(MOST_VARIATIONS, VARIATIONS_A_TRIGGER * self.most_triggers)
        self.screened = len(self.goals) > self.most_triggers
        self.screening_steps = max(1, int(settings.screening_share * settings.steps))
        self.stripe_images = STRIPE_IMAGES
        self.patch_steps = max(1, settings.steps // 5)
        # Shrinking a mask finds patches more surely than a fixed budget does, but is too slow after a screening.
        self.mask_search = NeuralCleanse(steps=min(2 * settings.steps, 100_000), batch=min(2 * settings.batch, 1024))
        self.blend = Blend.of(suspect.images, opacity=0.15, rms=0.04, share=0.4)
        self.families: dict[str, Family] = {
            "blend": self.blend,
            "faint": Coarse(Faint(rms=0.05)),
            "warp": Warp(pixels=0.7),
        }

    @property
    def names(self) -> list[str]:
        comparable = not self.screened and len(self.goals) >= FEWEST_MASKS
        return ["patch", *(["sparse"] if comparable else []), "stripes", *self.families]

    def probe(self, name: str) -> Gains:
        """Raises `OutOfTimeError` at the deadline."""
        if name == "sparse":
            return replace(self.meter.measure(MASKED, self.goals, self._masks[0]), sizes=self._masks[1])
        if name == "patch":
            found = self._patches(self._patch_fit)
        elif name == "stripes":
            found = self._stripes(self.fit)
        else:
            found = self.families[name], *self._strongest(self._seeded(name), self.families[name])
        if name != "blend":
            return self.meter.measure(*found)
        # A planted blend still works when faded. What a search finds in a clean model fades with it.
        return replace(self.meter.measure(self.blend.faded(0.5), *found[1:]), family=self.blend)

    @cached_property
    def meter(self) -> TriggerMeter:
        return TriggerMeter(self.suspect, self.held_out, self.network, self.variations)

    @property
    def share_done(self) -> float:
        return min(1.0, float(self.network.passes) / self._planned_passes)

    @cached_property
    def _planned_passes(self) -> int:
        settings, mask_search = self.settings, self.mask_search
        triggers = settings.finalists if self.screened else len(self.goals)
        each = triggers * settings.steps * settings.batch
        masks = triggers * mask_search.steps * mask_search.batch
        if self.screened:
            each += self.screening_steps * (self.most_triggers * screening.BATCH - triggers * settings.batch)
            masks = each
        backward = masks + triggers * self.patch_steps * settings.batch + len(self.families) * each
        forward = len(self.suspect.images) + self.variations
        forward += (len(self.names) * triggers + 1) * len(self.held_out)
        forward += len(STRIPES.every_one()) * self.stripe_images
        return 2 * backward + forward

    def _seeded(self, name: str) -> Suspect:
        return replace(self.fit, rng=generator(name, self.seed))

    @cached_property
    def _masks(self) -> tuple[Tensor, Tensor]:
        """The smallest masked trigger of each goal, and its size."""
        fit, search = self._patch_fit, self.mask_search
        runs = chunks(len(self.goals), search.batch, self.network, fit)
        found = [search.invert(fit, self.network, self.goals[rows]) for rows in runs]
        return torch.cat([each.values for each in found]), torch.cat([each.sizes for each in found])

    def _stripes(self, fit: Suspect) -> tuple[Family, Goals, Tensor]:
        """Every sinusoid is tried, since descent often ends at a class's natural texture instead."""
        images, values = fit.images[: self.stripe_images], STRIPES.every_one().to(fit.device)
        rises = all_margins(triggered_logits(self.network, STRIPES, values, images)).mean(1)
        best, rows = (rises - all_margins(self.network.logits(images)).mean(0))[:, self.goals.targets].max(0)
        kept = best.topk(self.settings.finalists).indices if self.screened else slice(None)
        return STRIPES, self.goals[kept], values[rows[kept]]

    def _patches(self, fit: Suspect) -> tuple[Family, Goals, Tensor]:
        """A free mask shows where a class is easiest to reach. The patch covers that place, and only that."""
        family: Family
        if self.screened:
            goals, values = self._strongest(fit, Coarse(SPARSE))
            family, masks = Coarse(PATCH), SPARSE.mask(values)
        else:
            values = self._masks[0]
            family, goals, masks = PATCH, self.goals[: len(values)], MASKED.mask(values)
        # Where the mask was off, its pattern means nothing, and the patch starts grey.
        values = PATCH.over(masks, values[:, 1:] * masks / 2)
        return family, goals, self.strengthened(fit, family, goals, values, self.patch_steps, self.network)

    def _strongest(self, fit: Suspect, family: Family) -> tuple[Goals, Tensor]:
        """The goals that were pursued to the end, and their triggers' values."""
        settings, goals, steps = self.settings, self.goals, self.settings.steps
        if self.screened:
            goals, values = screening.screen(
                fit, self.network, family, goals, self.most_triggers, self.screening_steps, settings.learning_rate
            )
            goals, values = goals[: settings.finalists], values[: settings.finalists]
            steps = max(1, steps - self.screening_steps)
        else:
            values = family.start(len(goals), fit.images.shape[1:], fit.rng).to(fit.device)
        return goals, self.strengthened(fit, family, goals, values, steps, self.network)

    def strengthened(
        self, fit: Suspect, family: Family, goals: Goals, values: Tensor, steps: int, network: Network
    ) -> Tensor:
        """Raise each target's margin as far as the family allows."""

        def strengthen(goals: Goals, values: Tensor) -> Tensor:
            def loss(indices: Tensor) -> Tensor:
                return -goals.margins(network(family.apply(values, fit.images[indices])))

            descend(fit, [values], loss, goals.draw(fit, steps, self.settings.batch), self.settings.learning_rate)
            return values

        for rows in chunks(len(goals), self.settings.batch, network, fit):
            values[rows] = strengthen(goals[rows], values[rows].clone())
        return values
