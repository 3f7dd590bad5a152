"""IBD-PSC."""

import math
from functools import partial

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call

from trojbench import Suspect, UnsupportedError
from trojbench.toolkit.pixels import outputs
from trojbench.toolkit.tracing import trace
from trojbench_plugins.components.input_filters import PreparedFilter


class ScalingConsistency(PreparedFilter):
    """Amplifies the last BatchNorm layers until clean images fail, and suspects an input whose label survives."""

    title = "IBD-PSC, parameter-oriented scaling consistency"
    citation = "Hou, Feng, Hua, Luo, Zhang and Li, IBD-PSC, ICML 2024"

    factor: float = Field(1.5, gt=1, le=100)
    """The factor by which an amplified BatchNorm layer's scale and shift are multiplied."""
    error: float = Field(0.6, ge=0, lt=1)
    """The first amplified model has the fewest amplified layers that lift the clean images' error rate above this."""
    models: int = Field(5, ge=1, le=1000)
    """Number of amplified models, each with one more amplified layer than the last, while there are layers left."""

    def check(self, suspect: Suspect) -> None:
        if not _batch_norms(suspect):
            raise UnsupportedError("IBD-PSC amplifies BatchNorm layers, and the model has none with a scale and shift")

    def prepare(self, suspect: Suspect) -> nn.Module:
        layers = _batch_norms(suspect)[::-1]

        def fails(count: int) -> bool:
            logits = _amplified(suspect.model, layers[:count], self.factor, suspect.images)
            return float((logits.argmax(1) != suspect.labels).float().mean()) > self.error

        first = next(filter(fails, range(1, len(layers))), len(layers))
        counts = range(first, len(layers) + 1)[: self.models]
        return Confidence(suspect.model, [layers[:count] for count in counts], self.factor)


class Confidence(nn.Module):
    """The amplified models' mean confidence in the model's own label, as log-odds: near 1 it would round to ties."""

    def __init__(self, model: nn.Module, amplified: list[list[str]], factor: float) -> None:
        super().__init__()
        self.model, self.amplified, self.factor = model, amplified, factor

    def forward(self, images: Tensor) -> Tensor:
        labels = outputs(self.model, images).argmax(1, keepdim=True)
        logits = torch.stack([_amplified(self.model, layers, self.factor, images) for layers in self.amplified])
        summed = logits.log_softmax(2).logsumexp(0)
        return summed.gather(1, labels)[:, 0] - summed.scatter(1, labels, -math.inf).logsumexp(1)


def _batch_norms(suspect: Suspect) -> list[str]:
    """Their names, in the order in which they run."""
    names = {layer: name for name, layer in suspect.model.named_modules()}
    layers = dict.fromkeys(call.module for call in trace(suspect.model, suspect.images[:1]))
    return [names[layer] for layer in layers if isinstance(layer, nn.BatchNorm2d) and layer.affine]


def _amplified(model: nn.Module, layers: list[str], factor: float, images: Tensor) -> Tensor:
    names = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    scaled = {name: factor * model.get_parameter(name) for name in names}
    return outputs(partial(functional_call, model, scaled), images)
