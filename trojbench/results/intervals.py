"""95% intervals for an AUC and for the difference of two, which hold in small zoos and near an AUC of 1."""

import math
from functools import cached_property

import numpy as np
from scipy.optimize import brentq

from trojbench.toolkit import roc

Z_95 = 1.959964
FEW_GROUPS = 5
"""With this many groups, an estimated variance or correlation gets half the weight. Chosen by simulation."""


class AucEstimate:
    """One detector's AUC. Models of one group may score alike, so the groups are the sample."""

    def __init__(self, scores: np.ndarray, poisoned: np.ndarray, groups: np.ndarray) -> None:
        placements = roc.placements(scores, poisoned)
        self.value = roc.auc(scores, poisoned)
        members = np.unique(groups, return_inverse=True)[1]
        self.sizes: list[float] = []
        """The effective number of poisoned and of clean groups (Kish's), which is less if they differ in size."""
        self.errors = np.zeros(members.max() + 1)
        """Each group's term of DeLong's standard error."""
        for kind in (poisoned, ~poisoned):
            shares = kind / kind.sum()
            size = round(1 / float(np.square(np.bincount(members, shares)).sum()), 9)
            self.errors += np.bincount(members, shares * (placements - self.value)) * math.sqrt(size / max(size - 1, 1))
            self.sizes.append(size)
        self.trust = min(self.sizes) / (min(self.sizes) + FEW_GROUPS)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """A score interval: every AUC that is within 1.96 of its own standard errors of the estimate."""
        inside = min(max(self.value, 1e-9), 1 - 1e-9)
        # Variances are in units of AUC x (1 - AUC).
        largest = 1 / min(self.sizes)
        observed = min(float(self.errors @ self.errors) / (inside * (1 - inside)), largest)
        others, pairs = sum(self.sizes) / 2 - 1, math.prod(self.sizes)

        def excess(true: float) -> float:
            # Newcombe's formula is too low for a detector that finds some backdoors and quite misses the rest.
            newcombe = (1 + others * (1 - true) / (2 - true) + others * true / (1 + true)) / pairs
            variance = self.trust * max(newcombe, observed) + (1 - self.trust) * largest
            return abs(self.value - true) - Z_95 * math.sqrt(true * (1 - true) * variance)

        low = brentq(excess, 0, inside) if self.value > 0 else 0.0
        return low, brentq(excess, inside, 1) if self.value < 1 else 1.0


def difference_interval(first: AucEstimate, second: AucEstimate) -> tuple[float, float]:
    """For the first AUC minus the second, on the same models, from their own intervals (Zou and Donner's MOVER)."""
    correlation = _correlation(first, second)

    def margin(one: float, other: float) -> float:
        return math.sqrt(one**2 + other**2 - 2 * correlation * one * other)

    (first_low, first_high), (second_low, second_high) = first.interval, second.interval
    difference = first.value - second.value
    return (
        difference - margin(first.value - first_low, second_high - second.value),
        difference + margin(first_high - first.value, second.value - second_low),
    )


def _correlation(first: AucEstimate, second: AucEstimate) -> float:
    """Of the two estimates. It errs low, which widens the interval: a few models are often ranked alike by luck."""
    if min(first.sizes) < FEW_GROUPS:
        return -1.0
    scale = float(np.linalg.norm(first.errors) * np.linalg.norm(second.errors))
    observed = float(first.errors @ second.errors) / scale if scale > 1e-9 else 0.0
    return min(observed, first.trust * observed)
