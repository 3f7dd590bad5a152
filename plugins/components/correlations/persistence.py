"""Correlations between neurons, and the Vietoris-Rips persistence of the distances that they define."""

from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trojbench import UnsupportedError

CONSTANT = 1e-5
"""A neuron is constant if it moves by less than this share of its size: float32 rounding does as much."""
ROUNDING = 1e-6
"""How far a matrix may be from a true distance matrix, and the length below which a bar is only rounding."""
TWINS = 1e-12

STATISTICS = ("bars", "mean_persistence", "max_persistence", "top_persistence", "mean_midlife", "median_midlife")
FEATURES = tuple(f"h{dimension}_{name}" for dimension in (0, 1) for name in STATISTICS)


class Diagram(NamedTuple):
    """Finite bars as rows of birth and death. The one component that never dies is left out."""

    h0: np.ndarray
    h1: np.ndarray


def responsive(activations: Tensor) -> Tensor:
    """Which neurons vary within a group of samples. The axes are (groups,) samples and neurons."""
    groups = activations.reshape(-1, *activations.shape[-2:])
    high, low = groups.amax(1), groups.amin(1)
    return (high - low).amax(0) > CONSTANT * torch.maximum(high, -low).amax(0)


def _cosines(vectors: Tensor, padding: Tensor | float = 0.0) -> Tensor:
    scaled = vectors / (vectors.square().mean(0) + padding).sqrt()
    return (scaled.T @ scaled / len(vectors)).fill_diagonal_(1)


def pearson(activations: Tensor) -> Tensor:
    """Correlations of the responsive neurons, from samples by neurons."""
    samples = activations[:, responsive(activations)].double()
    return _cosines(samples - samples.mean(0))


def damped_pearson(activations: Tensor, damping: float) -> Tensor:
    """Correlations of the responsive neurons within groups of samples; the axes are group, sample and neuron.

    `damping` times a neuron's variance between the groups is added to its variance within them. So neurons are
    close only if they move together and by an amount that matters.
    """
    samples = activations[..., responsive(activations)].double()
    means = samples.mean(1, keepdim=True)
    between = (means - means.mean(0)).square().mean((0, 1))
    return _cosines((samples - means).flatten(0, 1), damping * between)


def distance_correlation(activations: Tensor) -> Tensor:
    """Székely's distance correlations of the responsive neurons, from samples by neurons."""
    samples = activations[:, responsive(activations)].double()
    gaps = (samples[:, None] - samples).abs()
    centred = gaps - gaps.mean(0) - gaps.mean(1, keepdim=True) + gaps.mean((0, 1))
    return _cosines(centred.flatten(0, 1)).clamp_(min=0).sqrt_()


def checked(distances: np.ndarray) -> np.ndarray:
    """An exact distance matrix. gudhi crashes on a negative entry and exhausts memory on the least asymmetry."""
    matrix = np.asarray(distances, dtype=np.float64)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not np.isfinite(matrix).all():
        raise ValueError("distances must be a square matrix of finite numbers")
    if matrix.min(initial=0) < -ROUNDING or np.abs(matrix - matrix.T).max(initial=0) > ROUNDING:
        raise ValueError("distances must be symmetric and not negative")
    matrix = np.maximum(np.maximum(matrix, matrix.T), 0)
    np.fill_diagonal(matrix, 0)
    return matrix


def require_gudhi() -> None:
    if find_spec("gudhi") is None:
        raise UnsupportedError(
            "persistent homology needs gudhi. Run `pip install gudhi`, or on Linux ARM, where it has no wheel, "
            "build it from its source (https://gudhi.inria.fr)."
        )


def rips(matrix: np.ndarray) -> Diagram:
    """The exact diagram of a `checked` matrix."""
    require_gudhi()
    from gudhi.sklearn.rips_persistence import RipsPersistence

    if len(matrix) < 2:
        return Diagram(np.empty((0, 2)), np.empty((0, 2)))
    persistence = RipsPersistence([0, 1], input_type="full distance matrix", num_collapses=0, homology_coeff_field=2)
    return Diagram(*(_lasting(np.reshape(bars, (-1, 2))) for bars in persistence.fit([]).transform([matrix])[0]))


def _lasting(bars: np.ndarray) -> np.ndarray:
    return bars[np.isfinite(bars[:, 1]) & (bars[:, 1] - bars[:, 0] > ROUNDING)]


def _without_twins(matrix: np.ndarray) -> np.ndarray:
    """Leave out each point that repeats another. The diagram stays the same, and small samples give many repeats."""
    first = (matrix <= TWINS).argmax(1)
    repeats = np.flatnonzero(first < np.arange(len(matrix)))
    twins = repeats[np.abs(matrix[repeats] - matrix[first[repeats]]).max(1) <= ROUNDING]
    kept = np.delete(np.arange(len(matrix)), twins)
    return matrix[kept][:, kept]


def _farthest_points(matrix: np.ndarray, count: int) -> list[int]:
    chosen = [int(matrix.sum(1).argmax())]
    gaps = matrix[chosen[0]].copy()
    while len(chosen) < count:
        chosen.append(int(gaps.argmax()))
        np.minimum(gaps, matrix[chosen[-1]], out=gaps)
    return chosen


def diagram(distances: np.ndarray, landmarks: int | None = None) -> Diagram:
    """H0 is always exact. Beyond `landmarks` distinct points, H1 is that of so many points, spread far apart."""
    from scipy.cluster.hierarchy import single
    from scipy.spatial.distance import squareform

    matrix = checked(distances)
    if len(matrix) > 1:
        matrix = _without_twins(matrix)
    if landmarks is None or len(matrix) <= landmarks:
        return rips(matrix)
    merges = single(squareform(matrix, checks=False))[:, 2]
    chosen = _farthest_points(matrix, landmarks)
    return Diagram(_lasting(np.column_stack([np.zeros_like(merges), merges])), rips(matrix[chosen][:, chosen]).h1)


def summarise(bars: Diagram) -> np.ndarray:
    """The paper's 12 features, in the order of `FEATURES`; zeros for a dimension without bars."""
    features = np.zeros((2, len(STATISTICS)))
    for row, (birth, death) in zip(features, (bars.h0.T, bars.h1.T), strict=True):
        if len(birth):
            life, midlife = np.sort(death - birth), (birth + death) / 2
            row[:] = len(life), life.mean(), life[-1], life[-5:].mean(), midlife.mean(), np.median(midlife)
    return features.ravel()
