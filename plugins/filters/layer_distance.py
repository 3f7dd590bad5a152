"""The default filter of `trojbench.guard`."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Suspect, UnsupportedError
from trojbench.toolkit.pixels import batches, outputs
from trojbench.toolkit.tracing import channel_means, watch, weighted_layers
from trojbench_plugins.components.input_filters import PreparedFilter

LEAST_SPREAD = 0.01
"""Of the channels' mean spread. A channel that clean images never wake would otherwise count without limit."""


class LayerDistance(PreparedFilter):
    """Suspects an input whose channel means lie far from its predicted class's, in all layers and in the last alone."""

    title = "Layer Distance, the Mahalanobis distance to the predicted class over all layers"
    version = 2

    shrinkage: float = Field(0.4, ge=0.001, le=1)
    """The weight of the diagonal in the covariance. A few images say little about how channels vary together."""
    typical: float = Field(0.8, gt=0.5, le=1)
    """The share of each class's clean images that describes it: those whose label the model is surest of."""

    def check(self, suspect: Suspect) -> None:
        if not _readable_layers(suspect):
            raise UnsupportedError("the model has no Conv2d or Linear layer to read")
        if len(suspect.labels.unique()) == len(suspect.labels):
            raise UnsupportedError("the spread within a class cannot be measured from one clean image a class")

    def prepare(self, suspect: Suspect) -> nn.Module:
        reader = ChannelMeans(suspect.model, _readable_layers(suspect))
        logits, *views = map(torch.cat, zip(*map(reader, batches(suspect.images, suspect.device)), strict=True))
        classes, groups = suspect.labels.unique(), []
        for label in classes:
            rows = (suspect.labels == label).nonzero().flatten()
            surest = logits[rows].double().log_softmax(1)[:, label].argsort(descending=True, stable=True)
            groups.append(rows[surest[: math.ceil(self.typical * len(rows))]])
        overall, last = (Mahalanobis([view[rows] for rows in groups], self.shrinkage) for view in views)
        return Distances(reader, classes, overall, last)


class ChannelMeans(nn.Module):
    """Each image's logits, the mean of every channel that enters one of these layers, and the last one's direction."""

    def __init__(self, model: nn.Module, layers: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.layers = model, layers

    @torch.no_grad()
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with watch(self.layers, channel_means) as means:
            logits = self.model(images)
        # A faint trigger gives weak features, which lie near every class unless their length is ignored.
        return logits, torch.cat(means, 1), functional.normalize(means[-1])


class Mahalanobis(nn.Module):
    """From the mean of a group, under one covariance for all groups that is shrunk towards its diagonal."""

    def __init__(self, groups: list[Tensor], shrinkage: float) -> None:
        super().__init__()
        residuals = torch.cat([group - group.mean(0) for group in groups])
        spreads = residuals.std(0)
        spreads += LEAST_SPREAD * float(spreads.mean()) or 1
        # The SVD inverts the covariance without building it: a large network has tens of thousands of channels.
        _, singular, directions = torch.linalg.svd(residuals / spreads, full_matrices=False)
        self.means, self.spreads = nn.Buffer(torch.stack([group.mean(0) for group in groups])), nn.Buffer(spreads)
        self.directions, self.shrinkage = nn.Buffer(directions), shrinkage
        self.variances = nn.Buffer((1 - shrinkage) * singular.square() / len(residuals) + shrinkage)

    def forward(self, features: Tensor, groups: Tensor) -> Tensor:
        residuals = (features - self.means[groups]) / self.spreads
        along = residuals @ self.directions.T
        across = residuals - along @ self.directions
        return ((along.square() / self.variances).sum(1) + across.square().sum(1) / self.shrinkage).sqrt()


class Distances(nn.Module):
    """The geometric mean of the two distances from the predicted class."""

    def __init__(self, reader: ChannelMeans, classes: Tensor, overall: Mahalanobis, last: Mahalanobis) -> None:
        super().__init__()
        self.reader, self.classes, self.overall, self.last = reader, nn.Buffer(classes), overall, last

    def forward(self, images: Tensor) -> Tensor:
        return outputs(lambda batch: self.logits_and_scores(batch)[1], images)

    def logits_and_scores(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, means, direction = self.reader(images)
        known, group = (logits.argmax(1, keepdim=True) == self.classes).max(1)
        scores = (self.overall(means, group) * self.last(direction, group)).sqrt()
        return logits, scores.where(known, math.inf)


def _readable_layers(suspect: Suspect) -> list[nn.Module]:
    """Those whose input has a row for each image. Attention within windows has more, and a position table has none."""
    layers = weighted_layers(suspect.model)
    for count in (1, 2):
        with watch(layers, lambda call: (call.module, getattr(call.input, "shape", []))) as calls, torch.no_grad():
            suspect.model(suspect.images[[0] * count])
        unfit = {layer for layer, shape in calls if len(shape) < 2 or shape[0] != count}
        layers = [layer for layer in dict(calls) if layer not in unfit]
    return layers
