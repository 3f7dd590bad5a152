"""SCAn, the statistical contamination analyser."""

import math

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Suspect, TrainingSet, UnsupportedError
from trojbench_plugins.components.class_features import (
    FEWEST_IMAGES,
    FeatureFilter,
    check_comparable,
    class_rows,
    excess_indices,
    penultimate,
    two_means,
    whitening,
)

TOLERANCE = 1e-5


class ContaminationAnalyser(FeatureFilter):
    """Learns from clean images how features vary within a class, and suspects a class that holds two identities."""

    title = "SCAn, the statistical contamination analyser"
    citation = "Tang et al., Demon in the Variant, USENIX Security 2021"

    threshold: float = Field(math.e**2, gt=0)
    """The anomaly index above which a class is contaminated."""
    steps: int = Field(100, ge=1)
    """The most steps of expectation-maximisation that estimate the covariances between and within classes."""

    @property
    def needs_images(self) -> bool:
        return True

    def check(self, suspect: Suspect) -> None:
        super().check(suspect)
        check_comparable(suspect)
        if len(suspect.labels) == len(suspect.labels.unique()):
            raise UnsupportedError("it needs several clean images of a class, to learn how they vary")

    def score(self, suspect: Suspect, training_set: TrainingSet) -> Tensor:
        """The class's anomaly index for the images of its foreign identity, and 0 for the others."""
        clean, clean_labels = penultimate(suspect, suspect.images).double(), suspect.labels.cpu()
        centre = clean.mean(0)
        identity, variation = covariances(clean - centre, clean_labels, self.steps)
        white = whitening(variation)
        between = white.T @ identity @ white
        ratios, foreign = [], []
        for label, rows in class_rows(training_set.labels, FEWEST_IMAGES):
            features = torch.cat([penultimate(suspect, training_set.images, rows), clean[clean_labels == label]])
            points = (features - centre) @ white
            if len(points.unique(dim=0)) < 2:
                continue
            # In whitened features, the paper's iterated linear discriminant is 2-means.
            group = two_means(points, suspect.rng)
            ratios.append(likelihood_ratio(points, group, between))
            # The true identity is the one with most of the clean images, or without any, the larger one.
            voters = group[len(rows) :] if len(points) > len(rows) else group
            foreign.append(rows[group[: len(rows)] != (voters.double().mean() > 0.5)])
        scores = torch.zeros(len(training_set))
        for rows, index in zip(foreign, excess_indices(ratios) if ratios else (), strict=True):
            scores[rows] = float(index)
        return scores

    def flag(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores > self.threshold


def covariances(features: Tensor, labels: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Of the identities and of the variations, where centred features are a class's identity plus a variation."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    means = features.new_zeros(len(counts), features.shape[1]).index_add(0, classes, features) / counts[:, None]
    identities = means
    for _ in range(steps):
        identity, variation = _covariance(identities[classes]), _covariance(features - identities[classes])
        white = whitening(variation)
        # Only the part of a mean that the variations could explain is in doubt.
        doubt = means @ white - _identities(means @ white, counts, white.T @ identity @ white)
        last, identities = identities, means - doubt @ white.T @ variation
        if (identities - last).norm() <= TOLERANCE * last.norm():
            break
    return identity, variation


def likelihood_ratio(points: Tensor, group: Tensor, between: Tensor) -> float:
    """Twice the log-likelihood that two identities gain over one, for each whitened point."""
    one = _identities(points.mean(0, keepdim=True), torch.tensor([len(points)]), between)
    two = torch.where(group[:, None], points[group].mean(0), points[~group].mean(0))
    return float((points - one).square().sum() - (points - two).square().sum()) / len(points)


def _identities(means: Tensor, counts: Tensor, between: Tensor) -> Tensor:
    """The expected identity behind each class's whitened mean."""
    variances, directions = torch.linalg.eigh(between)
    evidence = counts[:, None] * variances.clamp(min=0)
    return (means @ directions * evidence / (evidence + 1)) @ directions.T


def _covariance(points: Tensor) -> Tensor:
    return torch.atleast_2d(points.T.cov())
