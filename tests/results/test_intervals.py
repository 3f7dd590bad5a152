"""Coverage of the 95% intervals, in simulated zoos whose true AUCs are known."""

import numpy as np
import pytest
from scipy.stats import norm

from trojbench.results.intervals import AucEstimate, difference_interval


def coverage(victims, controls, shifts, attacks=1, kinship=0.0, agreement=0.0, missed=0.0, zoos=400):
    """How often the intervals hold the first AUC, the second, and their difference.

    Two detectors' scores are normal with correlation `agreement`, and higher by `shifts` for poisoned models. Models
    of one seed have correlation `kinship`. On the share `missed` of seeds, the scans of poisoned models fail.
    """
    rng = np.random.default_rng(0)
    groups = np.r_[np.tile(np.arange(victims), attacks), np.arange(controls)]
    poisoned = np.arange(len(groups)) < victims * attacks

    def noise(count):
        return rng.multivariate_normal([0, 0], [[1, agreement], [agreement, 1]], (zoos, count))

    scores = np.sqrt(kinship) * noise(controls)[:, groups] + np.sqrt(1 - kinship) * noise(len(groups))
    scores += np.outer(poisoned, shifts)
    scores[(norm.cdf(noise(controls)) < missed)[:, groups] & poisoned[:, None]] = -np.inf
    # A victim and the control of its own seed differ by less noise than other pairs do.
    unrelated, twins = (norm.cdf(np.array(shifts) / np.sqrt(2 * (1 - shared))) for shared in (0, kinship))
    areas = (1 - missed) * (unrelated + (twins - unrelated) / controls)
    truths = np.r_[areas, areas[0] - areas[1]]
    pairs = ([AucEstimate(column, poisoned, groups) for column in zoo.T] for zoo in scores)
    ends = np.array([(a.interval, b.interval, difference_interval(a, b)) for a, b in pairs])
    return ((ends[..., 0] <= truths) & (truths <= ends[..., 1])).mean(0)


@pytest.mark.parametrize(
    "zoo",
    [
        {"victims": 3, "controls": 3, "shifts": (1, 0)},
        {"victims": 3, "controls": 3, "shifts": (0, 0), "agreement": -0.5},
        {"victims": 5, "controls": 5, "shifts": (1, 0.5), "agreement": 0.97},
        {"victims": 10, "controls": 40, "shifts": (4, 2.3), "agreement": 0.7},
        {"victims": 6, "controls": 24, "shifts": (4, 1), "missed": 0.25},
        {"victims": 10, "controls": 40, "shifts": (2, 1), "attacks": 12, "kinship": 0.8},
    ],
    ids=["tiny", "opposed", "alike", "near one", "failed scans", "groups"],
)
def test_intervals_cover_the_truth(zoo):
    assert coverage(**zoo).min() > 0.93


def test_the_worst_known_case_falls_only_a_little_short():
    assert coverage(10, 40, (4, 2.3), missed=0.25, zoos=2000) == pytest.approx(0.92, abs=0.01)


def test_a_large_zoos_intervals_are_no_wider_than_needed():
    assert coverage(100, 100, (1.5, 1), agreement=0.7, zoos=800) == pytest.approx(0.955, abs=0.02)


def test_a_perfect_ranking_beats_chance_only_where_the_exact_test_agrees():
    def low(count):
        return AucEstimate(np.arange(2.0 * count), np.arange(2 * count) >= count, np.arange(2 * count)).interval[0]

    # Two-sided Mann-Whitney: p = 0.1 for three models of each kind, and 0.008 for five.
    assert low(3) < 0.5 < low(5) < low(50) < 1


def test_copies_of_a_model_add_no_certainty():
    scores, poisoned, groups = np.array([0, 3, 1, 2, 5, 4.0]), np.arange(6) >= 3, np.arange(6)
    copied = AucEstimate(*(np.repeat(values, 10) for values in (scores, poisoned, groups)))
    assert copied.interval == pytest.approx(AucEstimate(scores, poisoned, groups).interval)
