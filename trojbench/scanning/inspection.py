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
from trojbench.data.samples import image_budget
from trojbench.errors import InputError, UnsupportedError
from trojbench.findings import Finding, finite_or_none, make_suspect
from trojbench.models.architectures import count_outputs, scores_only, trial_pass
from trojbench.models.limits import check_classes, check_shape
from trojbench.models.logits import as_logits
from trojbench.pixels import rounded
from trojbench.scanning.competence import ADVICE, IDENTITY, better_normalisation, predict
from trojbench.scanning.detector import Detector, choose_detector
from trojbench.scanning.result import ScanResult, Verdict
from trojbench.scanning.thresholds import Threshold
from trojbench.stats.chance import near_chance

IMAGES_PER_CLASS = 75
HOLD_OUT_EVERY = 3
EXAMPLES = 6
DOUBTFUL_ACCURACY = 0.6
AMPLE_IMAGES, AMPLE_CLASSES = 200, 10
"""The least that a detector had when the shipped thresholds were measured."""
SCANT_MARGIN = 1.6
"""With less, clean models were seen to score up to 1.53 times the threshold."""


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

    logits = predict(model, images)
    result = ScanResult("inconclusive", "", detector.name, None, len(images), classes, len(labels.unique()))
    if not logits.isfinite().all():
        return replace(result, reason="The model's outputs on the clean images are not finite.")
    accuracy = _share(logits, labels)
    result = replace(result, accuracy=accuracy, notes=tuple(_notes(accuracy, result)))
    progress(f"Accuracy {accuracy:.1%} on {len(images)} clean images of {result.classes_with_images} classes.")
    try:
        with failures.exits_as_errors():
            detector.check(suspect, arch)
            if near_chance(logits.argmax(1), labels, classes):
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
    scant = len(suspect.labels) < AMPLE_IMAGES or result.classes_with_images < min(result.classes, AMPLE_CLASSES)
    verdict, reason = _decide(finding, detector.threshold, doubtful=scant and detector.shipped_threshold)
    result = replace(
        result,
        verdict=verdict,
        reason=reason,
        score=finding.score,
        calibration=detector.threshold if isinstance(detector.threshold, Threshold) else None,
        target=finding.target if verdict == "suspicious" else None,
        candidate=finding.target,
        source=finding.source,
        unfinished=finding.unfinished,
        class_scores=() if finding.class_scores is None else tuple(map(finite_or_none, finding.class_scores)),
        parts={name: finite_or_none(part) for name, part in finding.parts.items()},
    )
    if not finding.trigger or finding.target is None:
        return result
    meant = labels != finding.target if finding.source is None else labels == finding.source
    if meant.any():
        return _try_trigger(result, suspect.model, finding.trigger, images[meant], logits[meant])
    return result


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
    chosen = ranks.argsort(stable=True)[: min(image_budget(images.shape[1:]), int((ranks < IMAGES_PER_CLASS).sum()))]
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


def _decide(finding: Finding, threshold: Threshold | str, doubtful: bool) -> tuple[Verdict, str]:
    if finding.score is None:
        return "inconclusive", f"The detector has no answer: {str(finding.inconclusive).rstrip('.')}."
    if isinstance(threshold, str):
        return "inconclusive", f"There is a score but no verdict: {threshold}. Give one with --threshold."
    if doubtful and threshold.threshold < finding.score <= SCANT_MARGIN * threshold.threshold:
        return "inconclusive", (
            "The score is a little above the threshold, but with so few images or classes clean models get there too. "
            f"Give at least {AMPLE_IMAGES * 3 // 2} images, of every class or of {AMPLE_CLASSES} or more."
        )
    if finding.score > threshold.threshold:
        caveat = " The scan was cut short, and the threshold is meant for complete ones." if finding.unfinished else ""
        return "suspicious", f"The score is above the threshold.{caveat}"
    if finding.unfinished:
        return "inconclusive", "The time budget ran out before the scan was complete, with nothing found by then."
    return "nothing-found", "The score is not above the threshold. That does not prove that there is no backdoor."


@torch.no_grad()
def _try_trigger(
    result: ScanResult, model: nn.Module, trigger: Callable[[Tensor], Tensor], images: Tensor, logits: Tensor
) -> ScanResult:
    triggered = torch.cat([rounded(trigger(chunk)) for chunk in images.split(16)])
    return replace(
        result,
        trigger_success=_share(predict(model, triggered), result.candidate),
        success_without_trigger=_share(logits, result.candidate),
        held_out_images=len(images),
        examples=torch.stack([images[:EXAMPLES], triggered[:EXAMPLES]]).cpu(),
    )


def _share(logits: Tensor, wanted: Any) -> float:
    return float(logits.argmax(1).eq(wanted).double().mean())
