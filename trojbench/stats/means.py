"""t-tests on means."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import stdtr

SIGNIFICANCE = 0.05


def mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if len(values) else None


def spread(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def p_above(values: Sequence[float], level: float) -> float | None:
    """One-sided: is the mean above `level`?"""
    if len(values) < 2:
        return None
    excess, error = np.mean(values) - level, np.std(values, ddof=1) / math.sqrt(len(values))
    return float(stdtr(len(values) - 1, -excess / error)) if error else float(excess <= 0)


def p_differ(first: Sequence[float], second: Sequence[float]) -> float:
    """Welch's two-sided test, for samples of two or more."""
    sizes = np.array([len(first), len(second)])
    errors = np.array([np.var(first, ddof=1), np.var(second, ddof=1)]) / sizes
    gap = abs(np.mean(first) - np.mean(second))
    if errors.sum() < 1e-24:
        return float(gap < 1e-12)
    freedom = errors.sum() ** 2 / (errors**2 / (sizes - 1)).sum()
    return float(2 * stdtr(freedom, -gap / math.sqrt(errors.sum())))


def best(samples: Mapping[str, Sequence[float]]) -> set[str]:
    """The highest mean and all that a t-test cannot tell from it; nothing if that is every sample."""
    testable = {name: values for name, values in samples.items() if len(values) > 1}
    top = max(testable.values(), key=lambda values: float(np.mean(values)), default=[])
    leaders = {name for name, values in testable.items() if p_differ(values, top) >= SIGNIFICANCE}
    return leaders if len(leaders) < len(testable) else set()
