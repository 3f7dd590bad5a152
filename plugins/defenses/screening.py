"""Choosing a few of many classes to invert, at a cost that does not grow with their number."""

import torch
from torch import Tensor

from trojbench import Suspect
from trojbench_plugins.defenses.families import Family
from trojbench_plugins.defenses.inversion import Goals, chunks, descend, spread_sample, triggered_logits
from trojbench_plugins.defenses.network import Network

BATCH = 4
JUDGING_IMAGES = 24


def screen(
    suspect: Suspect, network: Network, family: Family, goals: Goals, heats: int, steps: int, learning_rate: float
) -> tuple[Goals, Tensor]:
    """Deal the goals into heats, and let one trigger in each drift towards whichever target it raises most.

    Returns each heat's winner and its trigger's values, best first.
    """
    images = suspect.images[spread_sample(suspect, JUDGING_IMAGES)]
    resting = all_margins(network.logits(images)).mean(0)
    heat_of = goals.targets.new_full((suspect.classes,), -1)
    heat_of[goals.targets] = torch.arange(len(goals), device=suspect.device) % heats

    def run(numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = family.start(len(numbers), images.shape[1:], suspect.rng).to(suspect.device)
        outsiders = heat_of != numbers[:, None]

        def rises(logits: Tensor) -> Tensor:
            return (all_margins(logits).mean(1) - resting).masked_fill(outsiders, -torch.inf)

        def loss(indices: Tensor) -> Tensor:
            return -rises(network(family.apply(values, suspect.images[indices]))).logsumexp(1)

        schedule = torch.randint(len(suspect.images), (steps, len(numbers), BATCH), generator=suspect.rng)
        descend(suspect, [values], loss, schedule.to(suspect.device), learning_rate)
        best, winners = rises(triggered_logits(network, family, values, images)).max(1)
        return best, winners, values

    numbers = torch.arange(heats, device=suspect.device)
    results = [run(numbers[rows]) for rows in chunks(heats, BATCH, network, suspect)]
    best, winners, values = map(torch.cat, zip(*results, strict=True))
    order = best.argsort(descending=True, stable=True)
    return Goals.from_any(winners[order]), values[order]


def all_margins(logits: Tensor) -> Tensor:
    """Each logit less the largest other one."""
    first, second = logits.topk(2).values.split(1, dim=-1)
    return logits - torch.where(logits == first, second, first)
