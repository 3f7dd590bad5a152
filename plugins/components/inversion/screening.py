"""Choosing a few of many classes to invert, at a cost that does not grow with their number."""

import torch
from torch import Tensor
from torch.nn import functional as F

from trojbench import Suspect
from trojbench_plugins.components.inversion.descent import Goals, chunks, descend, triggered_logits
from trojbench_plugins.components.inversion.families import Family
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.sampling import spread_sample

BATCH = 4
JUDGING_IMAGES = 24
NOMINEES = 2
SOFTNESS = 0.3
"""The temperature of a group's soft maximum, as a share of the usual distance to a class."""


def screen(
    suspect: Suspect, network: Network, family: Family, goals: Goals, groups: int, steps: int, learning_rate: float
) -> tuple[Goals, Tensor]:
    """Split the goals into groups, and optimise one trigger for each, towards whichever target it raises most.

    The nominees have a group each. Returns the winners and their triggers' values: nominees, then the best.
    """
    images = suspect.images[spread_sample(suspect, JUDGING_IMAGES)]
    resting = all_margins(network.logits(images)).mean(0)
    nominees = nominate(network, goals, images, suspect.rng)
    temperature = SOFTNESS * resting.abs().mean().clamp(min=1e-6)
    group_of = goals.targets.new_full((suspect.classes,), -1)
    others = goals.targets[~torch.isin(goals.targets, nominees)]
    group_of[nominees] = torch.arange(len(nominees), device=suspect.device)
    group_of[others] = len(nominees) + torch.arange(len(others), device=suspect.device) % (groups - len(nominees))

    def run(numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = family.start(len(numbers), images.shape[1:], suspect.rng).to(suspect.device)
        outsiders = group_of != numbers[:, None]

        def rises(logits: Tensor) -> Tensor:
            return (all_margins(logits).mean(1) - resting).masked_fill(outsiders, -torch.inf)

        def loss(indices: Tensor) -> Tensor:
            return -(rises(network(family.apply(values, suspect.images[indices]))) / temperature).logsumexp(1)

        schedule = torch.randint(len(suspect.images), (steps, len(numbers), BATCH), generator=suspect.rng)
        descend(suspect, [values], loss, schedule.to(suspect.device), learning_rate)
        best, winners = rises(triggered_logits(network, family, values, images)).max(1)
        return best, winners, values

    numbers = torch.arange(groups, device=suspect.device)
    results = [run(numbers[rows]) for rows in chunks(groups, BATCH, network, suspect)]
    best, winners, values = map(torch.cat, zip(*results, strict=True))
    best[: len(nominees)] = torch.inf
    order = best.argsort(descending=True, stable=True)
    return Goals.from_any(winners[order]), values[order]


def nominate(network: Network, goals: Goals, images: Tensor, rng: torch.Generator) -> Tensor:
    """The targets that rank highest on most images, once these are strewn with patches of random colour blocks."""

    def blocks(channels: int, cells: int, share_on: float) -> Tensor:
        on = torch.rand(len(images), channels, cells, cells, generator=rng) < share_on
        return F.interpolate(on.to(images), images.shape[-2:])

    strewn = images.lerp(blocks(images.shape[1], cells=28, share_on=0.5), blocks(1, cells=7, share_on=0.15))
    usual = all_margins(network.logits(strewn)).quantile(0.5, dim=0)
    return goals.targets[usual[goals.targets].topk(NOMINEES).indices]


def all_margins(logits: Tensor) -> Tensor:
    """Each logit less the largest other one."""
    first, second = logits.topk(2).values.split(1, dim=-1)
    return logits - torch.where(logits == first, second, first)
