"""The default filter of `trojbench.guard`."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Suspect, UnsupportedError
from trojbench.toolkit.pixels import batches, outputs
from trojbench.toolkit.tracing import channel_means, watch, weighted_layers
from trojbench_plugins.components.input_filters import PreparedFilter

LEAST_SPREAD = 0.01
"""Of the channels' mean spread. A channel that clean images never wake would otherwise count without limit."""


class LayerDistance(PreparedFilter):
    """Suspects an input whose channel means, over all layers at once, lie far from those of its predicted class."""

    title = "Layer Distance, the Mahalanobis distance to the predicted class over all layers"

    shrinkage: float = Field(0.6, ge=0.001, le=1)
    """The weight of the diagonal in the covariance. A few images say little about how channels vary together."""
    typical: float = Field(0.6, gt=0.5, le=1)
    """The share of each class's clean images that describes it: those whose label the model is surest of."""

    def check(self, suspect: Suspect) -> None:
        if not _readable_layers(suspect):
            raise UnsupportedError("the model has no Conv2d or Linear layer to read")
        if len(suspect.labels.unique()) == len(suspect.labels):
            raise UnsupportedError("the spread within a class cannot be measured from one clean image a class")

    def prepare(self, suspect: Suspect) -> nn.Module:
        reader = ChannelMeans(suspect.model, _readable_layers(suspect))
        logits, features = map(torch.cat, zip(*map(reader, batches(suspect.images, suspect.device)), strict=True))
        classes, groups = suspect.labels.unique(), []
        for label in classes:
            own = suspect.labels == label
            surest = logits[own].double().log_softmax(1)[:, label].argsort(descending=True, stable=True)
            groups.append(features[own][surest[: math.ceil(self.typical * len(surest))]])
        means = torch.stack([group.mean(0) for group in groups])
        residuals = torch.cat([group - mean for group, mean in zip(groups, means, strict=True)])
        spreads = residuals.std(0)
        spreads += LEAST_SPREAD * float(spreads.mean()) or 1
        # The SVD inverts the covariance without building it: a large network has tens of thousands of channels.
        _, singular, directions = torch.linalg.svd(residuals / spreads, full_matrices=False)
        variances = (1 - self.shrinkage) * singular.square() / len(residuals) + self.shrinkage
        return Mahalanobis(reader, classes, means, spreads, directions, variances, self.shrinkage)


class ChannelMeans(nn.Module):
    """Each image's logits, and the mean of every channel that enters one of these layers."""

    def __init__(self, model: nn.Module, layers: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.layers = model, layers

    @torch.no_grad()
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with watch(self.layers, channel_means) as means:
            logits = self.model(images)
        return logits, torch.cat(means, 1)


class Mahalanobis(nn.Module):
    """Under a covariance that has these variances along these directions, and `floor` along all others."""

    def __init__(
        self,
        reader: ChannelMeans,
        classes: Tensor,
        means: Tensor,
        spreads: Tensor,
        directions: Tensor,
        variances: Tensor,
        floor: float,
    ) -> None:
        super().__init__()
        self.reader, self.floor = reader, floor
        self.classes, self.means, self.spreads = nn.Buffer(classes), nn.Buffer(means), nn.Buffer(spreads)
        self.directions, self.variances = nn.Buffer(directions), nn.Buffer(variances)

    def forward(self, images: Tensor) -> Tensor:
        return outputs(lambda batch: self.logits_and_scores(batch)[1], images)

    def logits_and_scores(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = self.reader(images)
        known, index = (logits.argmax(1, keepdim=True) == self.classes).max(1)
        residuals = (features - self.means[index]) / self.spreads
        along = residuals @ self.directions.T
        across = residuals - along @ self.directions
        squares = (along.square() / self.variances).sum(1) + across.square().sum(1) / self.floor
        return logits, squares.sqrt().where(known, math.inf)


def _readable_layers(suspect: Suspect) -> list[nn.Module]:
    """Those whose input has a row for each image. Attention within windows has more, and a position table has none."""
    layers = weighted_layers(suspect.model)
    for count in (1, 2):
        with watch(layers, lambda call: (call.module, getattr(call.input, "shape", []))) as calls, torch.no_grad():
            suspect.model(suspect.images[[0] * count])
        unfit = {layer for layer, shape in calls if len(shape) < 2 or shape[0] != count}
        layers = [layer for layer in dict(calls) if layer not in unfit]
    return layers
