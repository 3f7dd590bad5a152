"""Recovers the logits of a model that ends in a softmax or a log-softmax."""

import torch
from torch import Tensor, nn

from trojbench.toolkit.tracing import Call, watch

TOLERANCE = 1e-4


class LayerOutput(nn.Module):
    """Answers with what one of a model's layers returns."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        super().__init__()
        self.model = model
        self.layer = layer

    def forward(self, images: Tensor) -> Tensor:
        with watch([self.model.get_submodule(self.layer)], lambda call: call.output) as outputs:
            self.model(images)
        return outputs[-1].flatten(1)


class Logarithm(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).float().clamp_min(torch.finfo(torch.float32).tiny).log()


def as_logits(model: nn.Module, images: Tensor) -> nn.Module:
    """The model itself, unless its outputs on these images are probabilities or their logarithms.

    The layer before the softmax is preferred to a logarithm after it, which has no gradient once the model is sure.
    """
    with torch.no_grad():
        outputs = model(images)
    probabilities = _probabilities(outputs)
    if probabilities is None:
        return model
    names, size = {layer: name for name, layer in model.named_modules()}, (outputs.shape[:1], outputs.numel())
    seen: dict[str, Tensor] = {}

    def record(call: Call) -> None:
        if isinstance(call.output, Tensor) and (call.output.shape[:1], call.output.numel()) == size:
            seen[names[call.module]] = call.output.flatten(1).clone()

    with torch.no_grad(), watch(names, record):
        model(images)
    for name, output in reversed(seen.items()):
        if _probabilities(output) is None and torch.allclose(output.softmax(1), probabilities, 1e-3, 1e-30):
            return LayerOutput(model, name).eval()
    return Logarithm(model).eval() if probabilities is outputs else model


def _probabilities(outputs: Tensor) -> Tensor | None:
    for candidate in (outputs, outputs.exp()):
        if (candidate >= 0).all() and ((candidate.sum(1) - 1).abs() < TOLERANCE).all():
            return candidate
    return None
