"""`guard`: a model that also flags the inputs which seem to carry a trigger."""

import copy
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from trojbench.api.errors import InputError, reported
from trojbench.api.mitigation import InputFilter
from trojbench.config.methods import choose
from trojbench.stages.filter import prepared
from trojbench.stages.findings import check, make_suspect
from trojbench.toolkit import roc
from trojbench.toolkit.pixels import batches, outputs
from trojbench.toolkit.seeds import derive_seed, generator
from trojbench.workflows.scanning.borrowing import with_logits
from trojbench.workflows.scanning.inspection import sample

DEFAULT = "layer-distance"
THRESHOLD_SHARE = 1 / 3
"""Of the clean images, unless the rate needs more. It may take up to half."""
_ONE_AT_A_TIME = threading.RLock()
"""A filter hooks layers or swaps weights while it runs. A lock in each guard would keep it from being copied."""


class Guarded(NamedTuple):
    predictions: Tensor
    """The model's class for each image."""
    flagged: Tensor
    """True for each image whose prediction should not be trusted."""


class Guard(nn.Module):
    """A frozen copy of a model, with an input filter and its threshold. It stays in eval mode."""

    def __init__(self, model: nn.Module, scorer: nn.Module, shape: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self.model, self.scorer, self.shape = model, scorer, tuple(shape)
        self.threshold = nn.Buffer(torch.tensor(-math.inf, device=device))
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Guarded:
        """Takes N x C x H x W images, as floats in [0, 1] or uint8. It answers on its own device."""
        predictions, scores = self._examine(images)
        return Guarded(predictions, scores > self.threshold)

    def score(self, images: Tensor) -> Tensor:
        """What is compared with `threshold`. It is infinite if a pixel, a logit or the filter's score is not finite."""
        return self._examine(images)[1]

    def _examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(images, Tensor) or images.shape[1:] != self.shape:
            given = (*images.shape,) if isinstance(images, Tensor) else type(images).__name__
            raise InputError(f"The guard takes a tensor of N x {' x '.join(map(str, self.shape))}, not {given}.")
        _check_type(images)
        device = self.threshold.device
        if not len(images):
            return torch.empty(0, dtype=torch.long, device=device), torch.empty(0, device=device)
        # The threshold was set without autocast, and a filter may need gradients.
        with _ONE_AT_A_TIME, torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            predictions, scores = zip(*map(self._examine_batch, batches(images.detach(), device)), strict=True)
        return torch.cat(predictions), torch.cat(scores)

    def _in_two_passes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return outputs(self.model, images.clone()), self.scorer(images)

    def _examine_batch(self, images: Tensor) -> tuple[Tensor, Tensor]:
        images = images.float()
        finite = images.isfinite().flatten(1).all(1)
        # Blanked, so that a filter cannot spread a NaN to the other images.
        images = images.where(finite.view(-1, 1, 1, 1), 0)
        with torch.enable_grad():
            logits, scores = getattr(self.scorer, "logits_and_scores", self._in_two_passes)(images)
        scores = torch.as_tensor(scores).detach().to(images.device, torch.float32)
        if scores.shape != finite.shape:
            raise InputError(f"The filter must give a number for each of {len(images)} images, not {(*scores.shape,)}.")
        return logits.argmax(1), scores.where(finite & logits.isfinite().all(1) & ~scores.isnan(), math.inf)


def guard(
    model: nn.Module,
    clean_images: Tensor | np.ndarray,
    labels: Tensor | np.ndarray | Sequence[int] | None = None,
    *,
    fpr: float = roc.FALSE_POSITIVE_RATE,
    defense: str | InputFilter | type[InputFilter] = DEFAULT,
    seed: int = 0,
) -> Guard:
    """A module that gives the model's prediction and a flag for each input: `predictions, flagged = guarded(images)`.

    The model maps pixels in [0, 1] to logits or probabilities, and is left as it was. The clean images are
    N x C x H x W, as floats in [0, 1] or uint8. Without their labels, the model's predictions stand in.
    The input filter `defense` is fitted on some of them. The others set a threshold that flags a share `fpr` of new
    clean images, on average.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    chosen = choose("defenses", defense, {}, {})
    if not isinstance(method := chosen.method(), InputFilter):
        raise InputError(f"{chosen.label} is not an input filter, as {DEFAULT} is.")
    with torch.inference_mode(False):
        images = _checked_images(clean_images)
        held_out = _threshold_count(len(images), fpr)
        first = sample(model, images[:8], torch.arange(len(images[:8])))[0]
        with _seeded(seed, first.device), torch.autocast(first.device.type, enabled=False):
            model = _frozen_copy(model, first)
            labels = _checked_labels(outputs(model, images, first.device), labels)
            order = torch.randperm(len(images), generator=generator("guard", seed))
            fitted_on = order[held_out:]
            suspect = make_suspect(model, *sample(model, images[fitted_on], labels[fitted_on]), seed)
            check(method, suspect)
            guarded = Guard(model, prepared(method, suspect), images.shape[1:], first.device)
            threshold = roc.threshold(guarded.score(images[order[:held_out]]).cpu().numpy(), fpr)
        if threshold == math.inf:
            raise InputError(
                "Too many clean images get no finite score to set a threshold. "
                "Give several images of every class that the model predicts."
            )
        guarded.threshold.fill_(threshold)
    return guarded


def _check_type(images: Tensor) -> None:
    if not images.is_floating_point() and images.dtype != torch.uint8:
        raise InputError(f"The images must be floats in [0, 1] or uint8, not {images.dtype}.")


def _checked_images(given: Tensor | np.ndarray) -> Tensor:
    if not isinstance(given, Tensor | np.ndarray) or given.ndim != 4:
        found = getattr(given, "shape", type(given).__name__)
        raise InputError(f"The clean images must be a tensor or an array of N x C x H x W, not {found}.")
    images = given.detach() if isinstance(given, Tensor) else torch.from_numpy(given.copy())
    _check_type(images)
    if images.dtype == torch.uint8:
        return images
    if not ((images >= 0) & (images <= 1)).all():
        raise InputError("The clean images must be floats in [0, 1] or uint8. Put any normalisation inside the model.")
    return images.float()


def _threshold_count(images: int, fpr: float) -> int:
    if not 0 < fpr < 1:
        raise InputError(f"The false-positive rate must be above 0 and below 1, not {fpr}.")
    # A new clean image scores above all of n others once in n + 1 times.
    needed = max(1, math.ceil(1 / fpr - 1e-9) - 1)
    if images < 2 * needed:
        raise InputError(
            f"A false-positive rate of {fpr:g} needs at least {2 * needed} clean images, half of them for the "
            f"threshold, but there are {images}. Give more images, or a higher fpr."
        )
    return max(needed, int(THRESHOLD_SHARE * images))


def _frozen_copy(model: nn.Module, images: Tensor) -> nn.Module:
    """In float32, with logits for outputs."""
    with reported("The model cannot be copied"):
        own = copy.deepcopy(model).float().eval().requires_grad_(False)
    return with_logits(own, images).eval()


def _checked_labels(logits: Tensor, given: Tensor | np.ndarray | Sequence[int] | None) -> Tensor:
    if not logits.isfinite().all():
        raise InputError("The model's outputs on the clean images are not all finite.")
    if given is None:
        return logits.argmax(1).cpu()
    with reported("The labels must be integers"):
        labels, (count, classes) = torch.as_tensor(given).cpu(), logits.shape
    if labels.shape != (count,) or labels.is_floating_point() or labels.min() < 0 or labels.max() >= classes:
        raise InputError(f"The labels must be {count} integers from 0 to {classes - 1}, one for each clean image.")
    return labels.long()


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Weight initialisers and dropout draw from the global generators, which the caller gets back as they were."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for rng in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            rng.manual_seed(derive_seed("guard", seed))
        yield
