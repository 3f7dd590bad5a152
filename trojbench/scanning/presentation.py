"""A scan's result as text, JSON and a page."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from trojbench.pixels import to_bytes
from trojbench.report.page import image_uri, render
from trojbench.scanning.result import ScanResult
from trojbench.scanning.thresholds import Threshold

CLASSES_SHOWN = 10


def as_json(result: ScanResult) -> str:
    return json.dumps(result.as_dict(), allow_nan=False)


def as_text(result: ScanResult, names: Sequence[str]) -> str:
    rows = [("Verdict", result.verdict.replace("-", " ")), ("Reason", result.reason), *_facts(result, names)]
    rows += [("Note", note) for note in result.notes]
    # Class names come from files, and must not carry line breaks or terminal codes.
    return "\n".join(
        f"{label:<17}{''.join(letter if letter.isprintable() else '?' for letter in text)}" for label, text in rows
    )


def as_page(result: ScanResult, names: Sequence[str], model: str) -> str:
    return render(
        "scan.html",
        result=result,
        model=model,
        facts=list(_facts(result, names)),
        examples=list(_examples(result)),
        ranking=_ranking(result, names),
    )


def _class(index: int, names: Sequence[str]) -> str:
    return f"class {index}" if names[index] == str(index) else f"class {index} ({names[index]})"


def _facts(result: ScanResult, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    if result.accuracy is not None:
        yield "Accuracy", f"{result.accuracy:.1%} on {result.images} clean images"
    if result.score is None:
        return
    against = "" if result.threshold is None else f", against a threshold of {result.threshold:.4g}"
    yield "Score", f"{result.score:.4g} from {result.defense}{against}"
    if result.calibration:
        yield from _error_rates(result.calibration)
    if result.candidate is not None:
        source = "" if result.source is None else f", from {_class(result.source, names)}"
        label = "Target" if result.verdict == "suspicious" else "Top candidate"
        yield label, _class(result.candidate, names) + source
    if result.trigger_success is not None:
        success = f"{result.trigger_success:.0%} of {result.held_out_images} images that were not used to find it"
        yield "Trigger success", f"{success} ({result.success_without_trigger:.0%} without it)"


def _error_rates(threshold: Threshold) -> Iterator[tuple[str, str]]:
    if not threshold.clean_models:
        yield "False positives", "not measured for this threshold"
        return
    for label, flagged, total, kind in (
        ("False positives", threshold.false_positives, threshold.clean_models, "clean"),
        ("True positives", threshold.true_positives, threshold.poisoned_models, "backdoored"),
    ):
        if total:
            yield label, f"{flagged / total:.1%}: this threshold flagged {flagged} of {total} {kind} models"
    if threshold.measured_on:
        yield "Measured on", threshold.measured_on


def _examples(result: ScanResult) -> Iterator[list[str]]:
    if result.examples is not None:
        for clean, triggered in result.examples.transpose(0, 1):
            change = (triggered - clean).abs()
            yield [image_uri(to_bytes(image)) for image in (clean, triggered, change / change.max().clamp_min(1e-6))]


def _ranking(result: ScanResult, names: Sequence[str]) -> list[dict[str, Any]]:
    scores = {index: score for index, score in enumerate(result.class_scores) if score is not None}
    lowest = min(scores.values(), default=0.0)
    span = max(scores.values(), default=0.0) - lowest or 1.0
    return [
        {"index": index, "name": names[index], "score": scores[index], "share": (scores[index] - lowest) / span}
        for index in sorted(scores, key=lambda index: -scores[index])[:CLASSES_SHOWN]
    ]
