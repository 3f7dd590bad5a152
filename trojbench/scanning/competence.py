"""Whether a model works on the clean images at all. If not, nothing that a detector says about it can be trusted."""

import math

import torch
from torch import Tensor, nn

VALUES_AT_ONCE = 2**20
LEAST_GAIN = 0.2
"""The share of the way from chance to perfect that a model must reach (Cohen's kappa)."""
LEAST_Z = 1.64
ADVICE = "Check the preprocessing (--mean, --std, --size) and the class order (--class-map)."


@torch.no_grad()
def predict(model: nn.Module, images: Tensor) -> Tensor:
    """Logits, in bounded memory."""
    return torch.cat([model(chunk) for chunk in images.split(max(1, VALUES_AT_ONCE // images[0].numel()))])


def near_chance(predictions: Tensor, labels: Tensor, classes: int) -> bool:
    """Chance is what these predictions would score if shuffled, so always naming the commonest class is no skill."""
    truths, guesses = (values.bincount(minlength=classes) / len(values) for values in (labels, predictions))
    chance = max(1 / classes, float(truths @ guesses) if truths.count_nonzero() > 1 else 0)
    gain = float((predictions == labels).double().mean()) - chance
    return gain < max(LEAST_GAIN * (1 - chance), LEAST_Z * math.sqrt(chance * (1 - chance) / len(labels)))
