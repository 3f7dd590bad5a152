"""ABS: artificial brain stimulation."""

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect, UnsupportedError
from trojbench_plugins.components.inversion.descent import Goals, chunks, descend, triggered_logits
from trojbench_plugins.components.inversion.families import MASKED, Trigger
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.inversion.neurons import NeuronDefense
from trojbench_plugins.components.inversion.stimulation import (
    Candidate,
    excitation,
    last_layers,
    shortlist,
    stimulate,
    survey,
)
from trojbench_plugins.components.sampling import spread_sample

OTHER_NEURONS = 1e-4
"""Weight of the rest of the layer, which the trigger should leave quiet."""
IN_USE = 0.01
"""A pixel counts towards the budget once its mask exceeds this."""
LOGIT_LIMIT = 6
"""On the mask and the pattern, so that a short search can still turn a pixel on or off."""


class BrainStimulation(NeuronDefense):
    """Finds neurons that force one class, and tests whether a small trigger that excites them forces it too."""

    version = 2
    title = "ABS, artificial brain stimulation"
    citation = "Liu, Lee, Tao, Ma, Aafer and Zhang, ABS, CCS 2019"

    layers: int = Field(1000, ge=1, le=1000)
    """The most layers that are stimulated, counted from the output."""
    neurons: int = Field(4500, ge=1, le=1_000_000)
    """The most neurons that are stimulated. Whole layers are taken, and always the last one."""
    images: int = Field(5, ge=1, le=1000)
    """Number of images on which a candidate neuron is stimulated."""
    levels: int = Field(2, ge=1, le=100)
    """Number of levels above 0 at which a neuron is stimulated."""
    candidates: int = Field(20, ge=1, le=1000)
    """Number of neurons for which a trigger is sought."""
    share: float = Field(0.0625, gt=0, le=1)
    """The mask's budget: the share of the pixels that a trigger may touch."""
    mask_weight: float = Field(0.4, ge=0)
    """The cost of a pixel while the mask is over its budget, in units of the layer's largest clean activation."""
    steps: int = Field(150, ge=1, le=100_000)
    """Number of optimisation steps for each trigger."""
    batch: int = Field(4, ge=1, le=1024)
    """Number of images for each trigger in a step."""
    learning_rate: float = Field(0.4, gt=0)
    """Learning rate of the Adam optimiser, on the logits of the mask and the pattern."""
    test_images: int = Field(200, ge=1, le=100_000)
    """Number of images on which each trigger's success rate (REASR) is measured."""
    logit_weight: float = Field(0.0, ge=0)
    """Weight of the target's margin in the loss, in units of the spread of the clean logits. The paper has none."""

    def check(self, suspect: Suspect) -> None:
        super().check(suspect)
        if not survey(Network(suspect, tuned=False), suspect.images[:2]):
            raise UnsupportedError("the model has no activation function whose neurons can be stimulated")

    def scan(self, suspect: Suspect) -> Evidence:
        network = Network(suspect)
        candidates = self.select(suspect, network)
        if not candidates:
            return Evidence(inconclusive="no neuron favours one class", unfinished=suspect.out_of_time())

        goals = Goals.from_any(torch.tensor([candidate.target for candidate in candidates], device=suspect.device))
        runs = chunks(len(candidates), self.batch, network, suspect)
        values = torch.cat([self.excite(suspect, network, candidates[rows], goals[rows]) for rows in runs])
        goals, tested = goals[: len(values)], spread_sample(suspect, self.test_images)
        hits = triggered_logits(network, MASKED, values, suspect.images[tested]).argmax(2) == goals.targets[:, None]
        eligible = goals.eligible(suspect.labels[tested])
        reasr = (hits & eligible).sum(1) / eligible.sum(1).clamp(min=1)
        return Evidence(
            class_scores=reasr.new_zeros(suspect.classes).scatter_reduce(0, goals.targets, reasr, "amax"),
            score=float(reasr.max()),
            target=int(goals.targets[reasr.argmax()]),
            trigger=Trigger(MASKED, values[reasr.argmax()]),
            unfinished=suspect.out_of_time(),
        )

    def select(self, suspect: Suspect, network: Network) -> list[Candidate]:
        """The stimulation analysis, which yields the neurons that may be compromised."""
        seeds = spread_sample(suspect, min(self.images, network.capacity))
        found: list[Candidate] = []
        for layer in last_layers(survey(network, suspect.images[seeds]), self.layers, self.neurons):
            # A neuron is ranked by its worst image, so one image is enough to rule most of them out.
            best = stimulate(suspect, network, layer, range(layer.width), seeds[:1], self.levels)[: self.candidates]
            found += stimulate(suspect, network, layer, [one.neuron for one in best], seeds, self.levels)
            if suspect.out_of_time():
                break
        return shortlist([one for one in found if (suspect.labels != one.target).any()], self.candidates)

    def excite(self, suspect: Suspect, network: Network, candidates: list[Candidate], goals: Goals) -> Tensor:
        """For each candidate, the mask and pattern within the budget that raise its neuron most."""
        values = MASKED.start(len(candidates), suspect.images.shape[1:], suspect.rng).to(suspect.device)
        budget = max(1, round(self.share * values[0, 0].numel()))
        spread = network.logits(suspect.images[spread_sample(suspect, self.images)]).std().clamp(min=1e-6)
        weights = {one.layer.number: values.new_zeros(len(candidates), 1, one.layer.width) for one in candidates}
        for row, one in enumerate(candidates):
            weights[one.layer.number][row] = -OTHER_NEURONS / one.layer.peak
            weights[one.layer.number][row, 0, one.neuron] = 1 / one.layer.peak

        def loss(indices: Tensor) -> Tensor:
            logits, neurons = excitation(network, set(weights), MASKED.apply(values, suspect.images[indices]))
            gain = self.logit_weight * goals.margins(logits) / spread
            for number, weight in weights.items():
                gain = gain + (neurons[number] * weight).sum(2)
            return self.mask_weight * mask_cost(MASKED.mask(values), budget) - gain.mean(1)

        schedule = goals.draw(suspect, self.steps, self.batch)
        descend(suspect, [values], loss, schedule, self.learning_rate, lambda: values.clamp_(-LOGIT_LIMIT, LOGIT_LIMIT))
        # The penalty leaves faint pixels beyond the budget, which together could act as an adversarial pattern.
        masks = values[:, 0].flatten(1)
        masks.scatter_(1, masks.argsort(dim=1, descending=True, stable=True)[:, budget:], -torch.inf)
        return values


def mask_cost(masks: Tensor, budget: int) -> Tensor:
    """Nothing within the budget; over it, each mask's sum; twice that once its square is over by a pixel all round."""
    used = (masks > IN_USE).sum((1, 2, 3))
    return ((used > budget).float() + (used > (budget**0.5 + 2) ** 2)) * masks.sum((1, 2, 3))
