"""`scan`: a verdict on each of one or more models, for Python and the command line."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeIs

import numpy as np
import torch
from torch import Tensor, nn

from trojbench.api.defense import Defense
from trojbench.api.errors import InputError
from trojbench.models.normalisation import Channels, parse_normalisation
from trojbench.models.preprocessing import Normalisation
from trojbench.runtime import failures
from trojbench.runtime.writing import check_writable
from trojbench.workflows.scanning.clean_images import CleanFolder
from trojbench.workflows.scanning.detector import choose_detector, choose_without_images
from trojbench.workflows.scanning.model_files import Source, find_models, holds_models
from trojbench.workflows.scanning.progress import ScanProgress
from trojbench.workflows.scanning.result import ScanResult
from trojbench.workflows.scanning.saving import report_folder, save_report, save_table
from trojbench.workflows.scanning.scanner import Scanner

type Listener = Callable[[ScanResult, int], None]
"""Takes each result as soon as it is ready, and the number of models in all."""
TABLE_TIME_SHARE = 0.05
"""The most of a scan's time that goes to rewriting its table, which grows with every model."""


def scan(
    model: nn.Module | Source | Sequence[Source],
    images: Tensor | np.ndarray | str | Path | None = None,
    labels: Tensor | np.ndarray | Sequence[int] | None = None,
    *,
    defense: str | Defense | None = None,
    params: Mapping[str, Any] | None = None,
    threshold: float | Path | None = None,
    fitted: str | Path | None = None,
    time_budget: float | None = None,
    seed: int = 0,
    arch: str | None = None,
    mean: Channels = None,
    std: Channels = None,
    size: int | None = None,
    class_map: str | Path | None = None,
    out: str | Path | None = None,
    progress: bool | Callable[[str], None] = False,
    on_result: Listener = lambda *_: None,
) -> Any:
    """Look for a backdoor in a classifier. The keyword arguments are the options of `trojbench scan`.

    Give a model's file and a folder of clean images; or a module, clean images and their labels. A module maps pixels
    in [0, 1] to logits or probabilities, is scanned on the device where it is, and is left as it was. Its images are
    N x C x H x W, as floats in [0, 1] or uint8, and their labels are output indices. Without images, the detectors
    that need none are run.

    Returns a `ScanResult`; or a list of them, for a list of files or a folder of models.
    """
    if time_budget is not None and not time_budget > 0:
        raise InputError(f"The time budget must be above 0 seconds, not {time_budget}.")
    _check_inputs(model, images, labels, size, class_map, for_files=(arch, mean, std, class_map))
    out = None if out is None else Path(out)
    if out:
        check_writable(out)
    choice = defense, params, threshold, Path(fitted) if fitted else None
    detectors = choose_without_images(*choice) if images is None else [choose_detector(*choice)]
    mean, std = parse_normalisation(mean, std)
    given = Normalisation(mean, std) if mean and std else None
    scanner = Scanner(detectors, time_budget, seed, ScanProgress(progress), arch, given, size)
    folder = CleanFolder(Path(images), Path(class_map) if class_map else None) if _is_path(images) else None
    with torch.random.fork_rng(devices=[]):
        if not isinstance(model, nn.Module):
            if is_several(model):
                return _of_several(scanner, [model] if _is_path(model) else model, folder, out, on_result)
            result = scanner.of_file(str(model), folder)
        elif size:
            result = scanner.of_module_alone(model, size)
        else:
            result = scanner.of_module(model, torch.as_tensor(images), torch.as_tensor(labels))
    on_result(result, 1)
    if out:
        save_report(result, out)
    return result


def is_several(model: Source | Sequence[Source]) -> bool:
    """A list, or a folder of models, even if it has only one."""
    return holds_models(model) if _is_path(model) else True


def _of_several(
    scanner: Scanner, sources: Sequence[Source], folder: CleanFolder | None, out: Path | None, on_result: Listener
) -> list[ScanResult]:
    models, others = find_models(sources, out)
    if others:
        scanner.progress.say(f"Passing over {len(others)} file(s) without a model's suffix, such as {others[0]}.")
    results: list[ScanResult] = []
    reported, tabled, table_due = 0, 0, time.monotonic()
    try:
        for name in models:
            scanner.progress.next_model(name, len(results), len(models))
            results.append(_of_one(scanner, name, folder))
            on_result(results[-1], len(models))
            if not out:
                continue
            save_report(results[-1], out / report_folder(results[-1]))
            reported = len(results)
            if (started := time.monotonic()) >= table_due:
                save_table(results, len(models), out)
                tabled, table_due = reported, started + (time.monotonic() - started) / TABLE_TIME_SHARE
    finally:  # Also after Ctrl-C, so that nothing finished is lost.
        if out and tabled < reported:
            save_table(results[:reported], len(models), out)
    return results


def _of_one(scanner: Scanner, name: str, folder: CleanFolder | None) -> ScanResult:
    try:
        with failures.exits_as_errors():
            return scanner.of_file(name, folder)
    except Exception as error:
        defense = ", ".join(detector.name for detector in scanner.detectors)
        return ScanResult("error", failures.reason(error), defense, None, 0, 0, 0, file=name)


def _is_path(value: object) -> TypeIs[Source]:
    return isinstance(value, str | Path)


def _check_inputs(
    model: object, images: object, labels: object, size: int | None, class_map: object, for_files: Sequence[object]
) -> None:
    if isinstance(model, nn.Module):
        fits = not _is_path(images) and (images is None) == (labels is None)
    else:
        are_files = _is_path(model) or (isinstance(model, Sequence) and all(map(_is_path, model)))
        fits = are_files and (images is None or _is_path(images))
    if not fits:
        raise InputError("Give a torch.nn.Module with images and labels, or models' files with a folder.")
    if not isinstance(model, nn.Module):
        if class_map and images is None:
            raise InputError("--class-map says which output each folder of --data stands for, so it needs --data.")
    elif any(option is not None for option in for_files) or (size is not None and images is not None):
        raise InputError("arch, mean, std, size and class_map are for a model's file, not for a module with images.")
    elif images is None and not size:
        raise InputError("A module does not state its image size. Give size, or clean images and their labels.")
