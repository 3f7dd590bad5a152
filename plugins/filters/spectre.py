"""SPECTRE."""

import math

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Suspect, TrainingSet
from trojbench_plugins.components.class_features import (
    FEWEST_IMAGES,
    FeatureFilter,
    class_rows,
    penultimate,
    principal_components,
    top_share,
    whitening,
)

ROUNDS = 8
POWER_STEPS = 15
IMAGES_A_DIMENSION = 8
"""With fewer, the covariance of what is kept is too noisy to whiten by."""


class Spectre(FeatureFilter):
    """Whitens each class by a robust estimate of its covariance, and suspects what then still stands out."""

    title = "SPECTRE"
    citation = "Hayase et al., SPECTRE: Defending Against Backdoor Attacks Using Robust Statistics, ICML 2021"

    poison_share: float = Field(0.2, gt=0, le=1 / 3)
    """The most of a class that is assumed to be poisoned. One and a half times as much is dropped from one class."""
    dimensions: int = Field(64, ge=1)
    """The most principal components to use. Each square number up to this is tried."""
    alpha: float = Field(4, ge=0, le=100)
    """How much the score favours the top direction: at 0 it is the squared norm, and it nears the top projection."""

    def score(self, suspect: Suspect, training_set: TrainingSet) -> Tensor:
        """Scaled so that a class's mean score is the strength of its signature."""
        scores = torch.zeros(len(training_set), dtype=torch.float64)
        for _, rows in class_rows(training_set.labels, FEWEST_IMAGES):
            most = min(self.dimensions, len(rows) // IMAGES_A_DIMENSION)
            points = principal_components(penultimate(suspect, training_set.images, rows), most)
            trials = [self._trial(points, root**2) for root in range(1, math.isqrt(points.shape[1]) + 1)]
            if trials:
                scores[rows] = max(trials, key=lambda trial: float(trial.mean()))
        return scores

    def flag(self, scores: Tensor, labels: Tensor) -> Tensor:
        _, rows = max(class_rows(labels), key=lambda each: float(scores[each[1]].mean()))
        flagged = torch.zeros_like(labels, dtype=torch.bool)
        flagged[rows] = top_share(scores[rows], 1.5 * self.poison_share)
        return flagged

    def _trial(self, points: Tensor, dimensions: int) -> Tensor:
        """Scores from the first few dimensions. Their strength is judged in all, so that trials can be compared."""
        few = points[:, :dimensions]
        scores = que_scores(_whitened(few, inliers(few, self.poison_share)), self.alpha)
        kept = ~top_share(scores, 1.5 * self.poison_share)
        return scores / scores.mean().clamp(min=1e-12) * que_scores(_whitened(points, kept), self.alpha).mean()


def que_scores(points: Tensor, alpha: float) -> Tensor:
    """Quantum entropy scores: x'Qx / tr Q, where Q is the matrix exponential of alpha (S - I) / (|S| - 1)."""
    if not points.shape[1]:
        return points.new_zeros(len(points))
    variances, directions = torch.linalg.eigh(points.T @ points / len(points))
    weights = (alpha * (variances - 1) / (variances[-1] - 1).clamp(min=1e-6)).softmax(0)
    return (points @ directions).square() @ weights


def inliers(points: Tensor, share: float) -> Tensor:
    """Diakonikolas et al.'s filter: drops the extremes of the quadratic form that varies most, while it varies more
    than a Gaussian's could. At most twice `share` of the points go."""
    rows, step = torch.arange(len(points)), 2 * share * len(points) / ROUNDS
    for done in range(1, ROUNDS + 1):
        values = _widest_quadratic(_whitened(points, rows)[rows])
        if values.square().mean() <= 1 + 10 * share * math.log(share) ** 2:
            break
        rows = rows[(values - values.median()).abs().argsort()[: len(points) - int(done * step)]]
    return rows


def _widest_quadratic(points: Tensor) -> Tensor:
    """x'Vx - tr V for the V of unit norm that gives it the most variance, by power iteration."""
    form = torch.eye(points.shape[1], dtype=points.dtype)
    for _ in range(POWER_STEPS):
        form = form / form.norm().clamp(min=1e-12)
        values = ((points @ form) * points).sum(1) - form.trace()
        form = points.T @ (values[:, None] * points)
    return values


def _whitened(points: Tensor, kept: Tensor) -> Tensor:
    centred = points - points[kept].mean(0)
    return centred @ whitening(centred[kept].T @ centred[kept] / len(centred[kept]))
