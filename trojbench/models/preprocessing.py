"""Whether a model's preprocessing suits it. If not, nothing that a detector says about it can be trusted."""

import time
from typing import NamedTuple

import torch
from scipy.stats import binom
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trojbench.data.samples import FEWEST_IMAGES
from trojbench.models.architectures import Classifier
from trojbench.toolkit.pixels import batches, outputs

ADVICE = "Check the preprocessing (--mean, --std, --size) and the class order (--class-map)."
SIGNIFICANCE = 0.002
"""For each normalisation that is tried, which makes about 1% for all of them."""
LEAST_GAIN = 0.03
TIME_SHARE = 0.2


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in self)
        return f"--mean {mean} --std {std}"

    @property
    def is_identity(self) -> bool:
        return set(self.mean) == {0} and set(self.std) == {1}


IDENTITY = Normalisation((0.0,), (1.0,))
USUAL_NORMALISATIONS = (
    IDENTITY,
    Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    Normalisation((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.262)),
    Normalisation((0.5,), (0.5,)),
    Normalisation((0.1307,), (0.3081,)),
    Normalisation((0.0,), (0.003922,)),
)


class Improvement(NamedTuple):
    normalisation: Normalisation
    accuracy: float
    accuracy_before: float

    def __str__(self) -> str:
        return f"{self.normalisation} raises the accuracy from {self.accuracy_before:.1%} to {self.accuracy:.1%}"


def logits_in_time(model: nn.Module, images: Tensor, deadline: float) -> Tensor:
    """Of all the images. If that would take much of the time left, of the first few, which show the accuracy."""
    rows, now = [], time.monotonic()
    for batch in batches(images, images.device):
        rows.append(outputs(model, batch))
        if len(rows) * len(rows[0]) >= FEWEST_IMAGES and time.monotonic() > now + TIME_SHARE * (deadline - now):
            break
    return torch.cat(rows)


def better_normalisation(
    network: nn.Module, in_use: Normalisation, images: Tensor, labels: Tensor, deadline: float
) -> Improvement | None:
    """A usual normalisation that is clearly more accurate than the one in use, and has a lower loss.

    With a wrong one a model can stay well above chance, yet lean to one class as a backdoored one does. The loss
    alone would mislead: scaling the input up lowers it for any underconfident model, such as a label-smoothed one.
    """

    def logits_under(normalisation: Normalisation, chosen: Tensor) -> Tensor:
        return outputs(Classifier(network, *normalisation).to(images.device), chosen)

    logits = logits_in_time(Classifier(network, *in_use).to(images.device), images, deadline)
    images, labels = images[: len(logits)], labels[: len(logits)]
    right, loss = logits.argmax(1) == labels, cross_entropy(logits, labels)
    if not _is_clear(int((~right).sum()), 0, len(labels)):
        return None
    better: dict[Normalisation, Tensor] = {}
    for rival in USUAL_NORMALISATIONS:
        if rival == in_use or len(rival.mean) > images.shape[1] or time.monotonic() > deadline:
            continue
        # The misclassified images first: most rivals mend too few of them to be worth a whole pass.
        mended = logits_under(rival, images[~right]).argmax(1) == labels[~right]
        if _is_clear(int(mended.sum()), 0, len(labels)):
            rival_logits = logits_under(rival, images)
            hits = rival_logits.argmax(1) == labels
            if _beats(hits, right) and cross_entropy(rival_logits, labels) < loss:
                better[rival] = hits
    # Of rivals that the images cannot tell apart, the one that is listed first.
    for rival, hits in better.items():
        if not any(_beats(other, hits) for other in better.values()):
            return Improvement(rival, float(hits.double().mean()), float(right.double().mean()))
    return None


def _beats(hits: Tensor, other: Tensor) -> bool:
    return _is_clear(int((hits & ~other).sum()), int((other & ~hits).sum()), len(hits))


def _is_clear(gained: int, lost: int, images: int) -> bool:
    """McNemar's exact test, one-sided, on the images that only one of two models classifies correctly."""
    return gained - lost >= LEAST_GAIN * images and binom.sf(gained - 1, gained + lost, 0.5) < SIGNIFICANCE
