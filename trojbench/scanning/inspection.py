"""The scan itself: accuracy, then the detector, then its trigger on images that it has not seen."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trojbench import failures
from trojbench.api.defense import Defense, Suspect
from trojbench.data.arrays import rank_in_class
from trojbench.data.samples import FEWEST_IMAGES, image_budget, images_a_class
from trojbench.errors import InputError, UnsupportedError
from trojbench.findings import finite_or_none, make_suspect
from trojbench.models.architectures import count_outputs, scores_only, trial_pass
from trojbench.models.limits import check_classes, check_shape
from trojbench.models.logits import as_logits
from trojbench.pixels import batches
from trojbench.scanning.competence import ADVICE, IDENTITY, better_normalisation, predict
from trojbench.scanning.confirmation import confirm
from trojbench.scanning.detector import Detector, choose_detector
from trojbench.scanning.kinds import kind_of
from trojbench.scanning.result import ScanResult
from trojbench.scanning.thresholds import Threshold
from trojbench.scanning.verdict import decide
from trojbench.stats.chance import lacks_skill

HOLD_OUT_EVERY = 3
DOUBTFUL_ACCURACY = 0.6
ACCURACY_SHARE = 0.2
"""Of a time budget, the most that measuring the accuracy may take."""


def scan(
    model: nn.Module,
    images: Tensor | np.ndarray,
    labels: Tensor | np.ndarray | Sequence[int],
    *,
    defense: str | Defense | None = None,
    params: Mapping[str, Any] | None = None,
    threshold: float | Path | None = None,
    fitted: str | Path | None = None,
    time_budget: float | None = None,
    seed: int = 0,
) -> ScanResult:
    """Look for a backdoor in a classifier, on the device where it is. The model is left as it was.

    `model` maps pixels in [0, 1] to logits or probabilities. `images` are clean, N x C x H x W, as floats in [0, 1]
    or uint8; `labels` are output indices. The keyword arguments are the options of `trojbench scan`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    deadline = deadline_after(time_budget)
    detector = choose_detector(defense, params, threshold, Path(fitted) if fitted else None)
    images, labels = _sample(model, torch.as_tensor(images), torch.as_tensor(labels))
    with _borrowed(model, images[:2]), torch.random.fork_rng(devices=[]):
        model = as_logits(scores_only(model, images[:2], "the model"), images[:8])
        result = inspect_model(model, images, labels, detector, deadline, seed)
        if better := better_normalisation(model, IDENTITY, images, labels, deadline):
            return result.with_note(f"The model seems to lack its normalisation: {better}. Put it inside the model.")
        return result


def deadline_after(seconds: float | None) -> float:
    if seconds is not None and not seconds > 0:
        raise InputError(f"The time budget must be above 0 seconds, not {seconds}.")
    return time.monotonic() + (seconds or math.inf)


def inspect_model(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    detector: Detector,
    deadline: float,
    seed: int,
    arch: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> ScanResult:
    """Freezes `model`, which must be in eval mode."""
    started = time.monotonic()
    images, labels = _sample(model, images, labels)
    classes = count_outputs(model, images[:2], "the model")
    check_classes(classes)
    if labels.max() >= classes:
        raise InputError(f"The labels reach {int(labels.max())}, but the model's outputs are 0 to {classes - 1}.")
    model = as_logits(model, images[:8])
    held_out = _held_out(labels)
    suspect = make_suspect(model, images[~held_out], labels[~held_out], seed, deadline)

    kind = kind_of(model, images, labels, classes)
    logits = _first_logits(model, images, started + ACCURACY_SHARE * (deadline - started))
    images, labels, held_out = (rows[: len(logits)] for rows in (images, labels, held_out))
    covered = len(suspect.labels.unique())
    result = ScanResult("inconclusive", "", detector.name, None, len(images), classes, covered, kind=kind)
    if not logits.isfinite().all():
        return replace(result, reason="The model's outputs on the clean images are not finite.")
    accuracy = float(logits.argmax(1).eq(labels).double().mean())
    result = replace(result, accuracy=accuracy, notes=tuple(_notes(accuracy, result)))
    progress(f"Accuracy {accuracy:.1%} on {len(images)} clean images of {result.classes_with_images} classes.")
    try:
        with failures.exits_as_errors():
            detector.check(suspect, arch)
            if lacks_skill(logits, labels):
                reason = f"An accuracy of {accuracy:.1%} on {len(images)} clean images is too near chance. {ADVICE}"
                return replace(result, reason=reason, notes=())
            progress(f"Scanning with {detector.name} ...")
            result = _detect(result, detector, suspect, images[held_out], labels[held_out], logits[held_out])
    except InputError:
        raise
    except Exception as error:
        result = replace(result, reason=f"The detector failed: {failures.reason(error)}.")
    return replace(result, seconds=time.monotonic() - started)


def _detect(
    result: ScanResult, detector: Detector, suspect: Suspect, images: Tensor, labels: Tensor, logits: Tensor
) -> ScanResult:
    """Run the detector, then try its trigger on these held-out images."""
    finding = detector.examine(suspect)
    needed = finding.seconds / finding.share_done if finding.unfinished and finding.share_done else None
    verdict, reason = decide(finding, detector.threshold, needed)
    result = replace(
        result,
        verdict=verdict,
        reason=reason,
        score=finding.score,
        calibration=detector.threshold.for_kind(result.kind) if isinstance(detector.threshold, Threshold) else None,
        target=finding.target if verdict == "suspicious" else None,
        candidate=finding.target,
        unfinished=finding.unfinished,
        seconds_needed=needed,
        class_scores=() if finding.class_scores is None else tuple(map(finite_or_none, finding.class_scores)),
        parts={name: finite_or_none(part) for name, part in finding.parts.items()},
    )
    # A search finds some trigger in every clean model, and to show it would only alarm.
    if verdict == "nothing-found":
        return result
    result = replace(result, source=finding.source)
    if not finding.trigger or (finding.unfinished and verdict != "suspicious"):
        return result
    return confirm(result, suspect.model, finding.trigger, images, labels, logits)


def _first_logits(model: nn.Module, images: Tensor, deadline: float) -> Tensor:
    """Of all the images, or past the deadline of enough to tell the model from chance."""
    rows, done = [], 0
    for batch in batches(images, images.device):
        rows.append(predict(model, batch))
        done += len(batch)
        if done >= FEWEST_IMAGES and time.monotonic() > deadline:
            break
    return torch.cat(rows)


@contextmanager
def _borrowed(model: nn.Module, images: Tensor) -> Iterator[None]:
    """In eval mode, and in float32 unless it takes these images as it is."""
    modes = [(module, module.training) for module in model.modules()]
    floats = [tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()]
    states = [(tensor, tensor.data, tensor.requires_grad) for tensor in floats]
    model.eval()
    try:
        try:
            trial_pass(model, images, "the model")
        except UnsupportedError:
            for tensor in floats:
                tensor.data = tensor.data.float()
        yield
    finally:
        for module, training in modes:
            module.training = training
        for tensor, data, requires_grad in states:
            tensor.data = data
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)


def _sample(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A bounded number of float images that take their classes in turn, on the model's device."""
    if images.ndim != 4 or len(images) == 0 or labels.shape != images.shape[:1]:
        raise InputError(f"Expected N x C x H x W images and N labels, not {(*images.shape,)} and {(*labels.shape,)}.")
    check_shape(images.shape[1:])
    if labels.is_floating_point() or labels.min() < 0:
        raise InputError("The labels must be integers from 0: the indices of the model's outputs.")
    ranks = torch.from_numpy(rank_in_class(labels.cpu().numpy()))
    wanted = int((ranks < images_a_class(len(labels.unique()))).sum())
    chosen = ranks.argsort(stable=True)[: min(image_budget(images.shape[1:]), wanted)]
    images = images.detach()[chosen]
    images = images / 255 if images.dtype == torch.uint8 else images.float()
    if not (images.min() >= 0 and images.max() <= 1):
        raise InputError("The images must be floats in [0, 1] or uint8. Put any normalisation inside the model.")
    device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), images.device)
    return images.to(device), labels[chosen].long().to(device)


def _held_out(labels: Tensor) -> Tensor:
    """About a third of each class, but never its first image, unless no class has a second."""
    ranks = torch.from_numpy(rank_in_class(labels.cpu().numpy())).to(labels.device)
    if ranks.any():
        return ranks % HOLD_OUT_EVERY == 1
    # Among a few classes, each one's only image is worth more to the detector.
    return torch.arange(len(labels), device=labels.device) % 20 == 19


def _notes(accuracy: float, result: ScanResult) -> Iterator[str]:
    if accuracy < DOUBTFUL_ACCURACY:
        yield f"The accuracy is low, which weakens the scan. {ADVICE}"
    if result.classes_with_images < result.classes:
        yield (
            f"The images cover {result.classes_with_images} of {result.classes} classes. "
            "A backdoor that works only on the others cannot be found."
        )
