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
    if error < 1e-12:  # Equal values have no t statistic, and a few of them prove little: use the sign test.
        return 0.5 ** len(values) if excess > 0 else 1.0
    return float(stdtr(len(values) - 1, -excess / error))


def p_differ(first: Sequence[float], second: Sequence[float]) -> float:
    """Welch's two-sided test, for samples of two or more."""
    sizes = np.array([len(first), len(second)])
    errors = np.array([np.var(first, ddof=1), np.var(second, ddof=1)]) / sizes
    gap = abs(np.mean(first) - np.mean(second))
    if errors.sum() < 1e-24:  # No t statistic, so use the permutation test.
        return 1.0 if gap < 1e-12 else 2 / math.comb(len(first) + len(second), len(first))
    freedom = errors.sum() ** 2 / (errors**2 / (sizes - 1)).sum()
    return float(2 * stdtr(freedom, -gap / math.sqrt(errors.sum())))


def tied_with_best(samples: Mapping[str, Sequence[float]]) -> set[str]:
    """The samples that Welch's test cannot tell from the one with the highest mean, which is among them."""
    top = max(filter(len, samples.values()), key=lambda values: (float(np.mean(values)), len(values)), default=[])
    testable = {name: values for name, values in samples.items() if min(len(values), len(top)) > 1}
    return {name for name, values in testable.items() if p_differ(values, top) >= SIGNIFICANCE}
