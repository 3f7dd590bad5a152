"""Finding groups of images that stand apart from the rest of their class, in the features of several layers."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trojbench import Suspect, TrainingSet
from trojbench.toolkit.anomaly import MAD_TO_SD
from trojbench.toolkit.pixels import outputs
from trojbench.toolkit.seeds import generator
from trojbench.toolkit.tracing import Call, watch, weighted_layers
from trojbench_plugins.components.class_features import FEWEST_IMAGES

MOST_LAYERS = 6
DEPTH = 0.75
"""Later layers hold little but the class, which poison shares with its target."""
MOST_FEATURES = 192
"""Of one layer."""
RIDGE = 0.05
ROUNDS = 4
MOST_LIKENESS = 0.3
"""Of a foreign group to the rest of its class, where the other classes have 0 and the rest has 1."""
MOST_COSINE = 0.4
MOST_STRANGERS = 0.1
"""The share of another class that may lie among a foreign group. Cover images are few; of a class from which the group
was mislabelled, half does."""
TINY = 1e-6


def layer_features(suspect: Suspect, data: TrainingSet) -> Tensor:
    """Standardised: each channel's mean and maximum at the input of layers spread over the model's depth."""
    layers, done = weighted_layers(suspect.model), 0
    projections: dict[int, Tensor] = {}

    def read(images: Tensor) -> Tensor:
        nonlocal done
        with watch(layers, lambda call: _pooled(call, len(images))) as pooled:
            suspect.model(images)
        # The first layer's input is the image itself.
        inner = [each for each in pooled[1:] or pooled if each.shape[1]]
        last = max(0, int(DEPTH * len(inner)) - 1)
        chosen = [inner[at] for at in torch.linspace(0, last, MOST_LAYERS).round().long().unique()]
        for width in {each.shape[1] for each in chosen if each.shape[1] > MOST_FEATURES} - set(projections):
            projections[width] = torch.randn(width, MOST_FEATURES, generator=generator(width)).to(images.device)
        done += len(images)
        suspect.progress(0.8 * done / len(data))
        return torch.cat([x @ projections[x.shape[1]] if x.shape[1] > MOST_FEATURES else x for x in chosen], 1)

    features = outputs(read, data.images, suspect.device)
    return features.sub_(features.mean(0)).div_(features.std(0) + TINY)


def _pooled(call: Call, count: int) -> Tensor:
    """A blend shows in the mean, and a patch in the maximum."""
    values = call.input.float()
    if len(values) % count:  # Not a function of each image, such as a table of positions.
        return values.new_empty(count, 0)
    if isinstance(call.module, nn.Conv2d):
        values = values.movedim(1, -1)
    values = values.reshape(count, -1, values.shape[-1])
    return values[:, 0] if values.shape[1] == 1 else torch.cat([values.mean(1), values.amax(1)], 1)


class Whitener:
    """Whitens a class by how the other classes vary, so that its own poison cannot hide in the covariance."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        self.features, self.classes = features, labels.unique(return_inverse=True)[1]
        counts = self.classes.bincount()
        self.means = features.new_zeros(len(counts), features.shape[1]).index_add(0, self.classes, features)
        self.means /= counts[:, None]
        self.scatter = sum(self._scatter(rows) for rows in torch.arange(len(labels)).split(1024))

    def _scatter(self, rows: Tensor) -> Tensor:
        residuals = self.features[rows] - self.means[self.classes[rows]]
        return (residuals.T @ residuals).double()

    def view(self, rows: Tensor) -> ClassView:
        others, width = len(self.features) - len(rows), self.features.shape[1]
        # The fewer images there are for each feature, the less their covariance is trusted.
        ridge = RIDGE * max(1, 4 * width / others) * torch.eye(width)
        lower = torch.linalg.cholesky((self.scatter - self._scatter(rows)) / others + ridge).float()
        white, own = torch.linalg.solve_triangular(lower, torch.eye(width), upper=False).T, self.features[rows]
        elsewhere = (self.features.sum(0) - own.sum(0)) / others - own.mean(0)
        return ClassView(self.features, self.classes, rows, white, (own - own.mean(0)) @ white, elsewhere @ white)


class ClassView(NamedTuple):
    features: Tensor
    """Of all classes."""
    classes: Tensor
    rows: Tensor
    white: Tensor
    points: Tensor
    """The class's features, centred and whitened."""
    elsewhere: Tensor
    """The mean of the other classes, likewise."""

    def is_unlike_its_class(self, group: Group) -> bool:
        """Whether the group lacks what marks out the rest of its class from the other classes."""
        inside, rest = (self.points[side].mean(0) - self.elsewhere for side in (group.members, ~group.members))
        return bool(inside @ rest <= rest.norm() * min(MOST_LIKENESS * rest.norm(), MOST_COSINE * inside.norm()))

    def is_unlike_other_classes(self, group: Group) -> bool:
        position = self.features @ (self.white @ (self.points[group.members].mean(0) - self.elsewhere))
        beyond = (position > position[self.rows[group.members]].median()) & (self.classes != self.classes[self.rows[0]])
        return bool((self.classes.bincount(beyond) <= MOST_STRANGERS * self.classes.bincount()).all())

    def among(self, kept: Tensor) -> ClassView:
        """Of only these images of the class."""
        centre = self.points[kept].mean(0)
        return self._replace(rows=self.rows[kept], points=self.points[kept] - centre, elsewhere=self.elsewhere - centre)


class Group(NamedTuple):
    members: Tensor
    position: Tensor
    """Of each image of the class, along the direction from the rest to the group."""

    @property
    def is_smaller_side(self) -> bool:
        return bool(2 * self.members.sum() <= len(self.members))

    @property
    def separation(self) -> float:
        """Between the two means, in standard deviations. Halving one Gaussian gives 2.65."""
        inside, outside = self.position[self.members], self.position[~self.members]
        return float((inside.mean() - outside.mean()) / ((inside.var() + outside.var()) / 2 + TINY).sqrt())


def groups(points: Tensor, directions: int) -> Iterator[Group]:
    """Both sides of each distinct split that starts along one of the main directions of centred, whitened points."""
    wide = points.shape[1] > len(points)
    vectors = torch.linalg.eigh(points @ points.T if wide else points.T @ points)[1].flip(1)[:, :directions]
    seen: list[Tensor] = []
    for position in (vectors if wide else points @ vectors).T:
        for _ in range(ROUNDS):
            position = _position(points, members := _upper_part(position))
        if all(min((members != other).sum(), (members == other).sum()) >= FEWEST_IMAGES / 2 for other in seen):
            seen.append(members)
            yield from (Group(members, position), Group(~members, -position))


def grown(points: Tensor, group: Group, margin: float) -> Tensor:
    """Each image's distance beyond the rest of the class, in the rest's standard deviations.

    The group takes in what is more than `margin` beyond, since a trigger shows faintly on some of its images.
    """
    members, position = group
    for _ in range(ROUNDS):
        rest = position[~members]
        spread = MAD_TO_SD * (rest - rest.median()).abs().median()
        distances = (position - rest.median()) / spread.clamp(min=TINY + 1e-3 * float(position.std()))
        members = group.members | (distances > margin)
        position = _position(points, members)
    return distances


def _position(points: Tensor, members: Tensor) -> Tensor:
    """An image's own share of the direction is left out, or any small group would seem to stand apart."""
    weights = torch.where(members, 1 / members.sum(), -1 / (~members).sum())
    return points @ (weights @ points) - weights * points.square().sum(1)


def _upper_part(values: Tensor) -> Tensor:
    """Otsu's split, with enough values on both sides."""
    ordered, order = values.double().sort(stable=True)
    below = torch.arange(FEWEST_IMAGES, len(values) - FEWEST_IMAGES + 1)
    sums = (ordered - ordered.mean()).cumsum(0)[below - 1]
    cut = below[(sums.square() / (below * (len(values) - below))).argmax()]
    return torch.zeros_like(values, dtype=torch.bool).index_fill(0, order[cut:], True)
