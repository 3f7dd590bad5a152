"""AGPD: activation gradient based poisoned sample detection."""

import math
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from pydantic import Field
from scipy.spatial.distance import jensenshannon
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from trojbench import DataFilter, Suspect, TrainingSet, UnsupportedError
from trojbench.toolkit.pixels import batches, outputs
from trojbench_plugins.components.class_features import FEWEST_IMAGES, check_comparable, class_rows, excess_indices

BINS = 99
LATE_LAYERS = slice(-4, -1)


class ActivationGradients(DataFilter):
    """Finds the class whose activation gradients differ most in direction, and peels off those far from clean ones."""

    title = "AGPD, activation gradient based poisoned sample detection"
    citation = "Yuan et al., Activation Gradient based Poisoned Sample Detection Against Backdoor Attacks, ICLR 2025"

    threshold: float = Field(math.e**2, gt=0)
    """The anomaly index above which a class is a target."""
    dispersion: float = Field(0.3, gt=0)
    """If no class is an outlier, those whose dispersion in a late layer is above this are targets."""
    closeness: float = Field(0.05, gt=0, lt=1)
    """Each round removes the images in this lowest share of the range of closeness to the clean gradient."""
    window: int = Field(10, ge=1)
    """Images are removed up to where this many rounds in a row change the distribution of closeness least."""

    def check(self, suspect: Suspect) -> None:
        check_comparable(suspect)
        activation_gradients(suspect, suspect.images[:2], 0)

    def score(self, suspect: Suspect, training_set: TrainingSet) -> Tensor:
        """Up to 1 by the angle to the clean gradient, plus 2 for an image that is peeled off."""
        right = outputs(suspect.model, suspect.images).argmax(1) == suspect.labels
        classes, references, dispersions = dict(class_rows(training_set.labels, FEWEST_IMAGES)), {}, []
        for label in classes:
            clean = suspect.images[right & (suspect.labels == label)]
            if not len(clean):
                raise UnsupportedError(f"it needs a clean image of class {label} that the model classifies correctly")
            references[label] = [layer.mean(0) for layer in activation_gradients(suspect, clean, label)]
        scores = torch.zeros(len(training_set))
        for label, rows in classes.items():
            layers = activation_gradients(suspect, training_set.images, label, rows)
            dispersions.append(list(map(dispersion, layers, references[label], strict=True)))
            scores[rows] = torch.stack(list(map(_distance, layers, references[label], strict=True))).mean(0).float() / 2
            suspect.progress(len(dispersions) / len(classes))
        layer, targets = self.targets(np.array(dispersions).T) if classes else (0, [])
        for label in np.array(list(classes))[targets].tolist():
            # Computed again, since every layer's gradients for every class may not fit in memory.
            gradients = activation_gradients(suspect, training_set.images, label, classes[label])[layer]
            scores[classes[label][self.peel(gradients, references[label][layer])]] += 2
        return scores

    def flag(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores > 1.5

    def targets(self, dispersions: np.ndarray) -> tuple[int, list[int]]:
        """From layers by classes, the layer that shows the targets best, and their columns."""
        indices = np.array([excess_indices(list(layer)) for layer in dispersions])
        layer = int(indices.max(1).argmax())
        if indices[layer].max() > self.threshold:
            return layer, np.flatnonzero(indices[layer] > self.threshold).tolist()
        # An all-to-all attack leaves no class an outlier.
        wide = dispersions > self.dispersion
        layer = max(range(len(wide))[LATE_LAYERS], key=lambda late: wide[late].sum(), default=0)
        return layer, np.flatnonzero(wide[layer]).tolist()

    def peel(self, gradients: Tensor, reference: Tensor) -> Tensor:
        """Marks the images that are taken before the distribution of the others settles."""
        to_clean, rounds = _distance(gradients, reference), torch.full((len(gradients),), math.inf)
        rounds[to_clean.argmax()] = 0
        histograms: list[np.ndarray] = []
        while (left := rounds.isinf()).any():
            to_poison = _distance(gradients[left], gradients[~left].mean(0))
            closeness = to_poison / (to_poison + to_clean[left]).clamp(min=1e-12)
            histograms.append(np.histogram(closeness, BINS, (0, 1))[0])
            taken = closeness <= closeness.min().lerp(closeness.max(), self.closeness)
            rounds[left.nonzero().flatten()[taken]] = len(histograms)
        changes = np.nan_to_num([jensenshannon(*pair) for pair in pairwise(histograms)] or [0])
        if len(changes) <= self.window:  # Too few rounds to settle, so stop after the one that changed most.
            return rounds <= int(changes.argmax()) + 1
        windows = np.lib.stride_tricks.sliding_window_view(changes, self.window)
        return rounds <= int((windows.mean(1) + 5 * windows.std(1)).argmin())


def dispersion(gradients: Tensor, reference: Tensor) -> float:
    """The root mean square change in cosine when the reference gives way to the gradient that is furthest from it."""
    to_clean = _distance(gradients, reference)
    change = to_clean - _distance(gradients, gradients[to_clean.argmax()])
    return float(change.index_fill(0, to_clean.argmax(), 0).square().mean().sqrt())


def activation_gradients(suspect: Suspect, images: Tensor, label: int, rows: Tensor | None = None) -> list[Tensor]:
    """For each convolution, images by channels: the gradient of the label's logit, summed over the map."""
    shifts: list[Tensor] = []

    def shift(module: nn.Module, inputs: Any, maps: Tensor) -> Tensor:
        # The gradient of a zero that is added to a channel is that sum, even if a later layer works in place.
        shifts.append(maps.new_zeros(*maps.shape[:2], 1, 1, requires_grad=True))
        return maps + shifts[-1]

    parts = []
    with ExitStack() as hooks, torch.enable_grad():
        for module in suspect.model.modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(module.register_forward_hook(shift))
        for batch in batches(images, suspect.device, rows):
            shifts.clear()
            logits = suspect.model(batch)[:, label]
            if not shifts:
                raise UnsupportedError("the model has no convolution whose gradients could be read")
            gradients = torch.autograd.grad(logits.sum(), shifts, materialize_grads=True)
            parts.append([gradient.reshape(len(batch), -1).cpu() for gradient in gradients])
    return [torch.cat(layer) for layer in zip(*parts, strict=True)]


def _distance(gradients: Tensor, direction: Tensor) -> Tensor:
    return (1 - cosine_similarity(gradients.double(), direction.double()[None], eps=1e-30)).clamp(0, 2)
