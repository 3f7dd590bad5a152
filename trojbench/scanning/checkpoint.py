"""Scans a model file with a folder of images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from torch import Tensor

from trojbench.data.class_map import assign_outputs, output_names, read_class_map
from trojbench.data.samples import Sample
from trojbench.hardware import default_device
from trojbench.models.loading import Loaded, load_weight_sets
from trojbench.models.normalisation import parse_normalisation
from trojbench.models.stems import fit_stem
from trojbench.scanning.competence import IDENTITY, Normalisation, better_normalisation
from trojbench.scanning.detector import Detector
from trojbench.scanning.inspection import inspect_model
from trojbench.scanning.result import ScanResult, gravest


@dataclass(frozen=True)
class Checkpoint:
    """A model and its clean images, as the user names them."""

    model: str
    data: Path
    arch: str | None = None
    mean: str | None = None
    std: str | None = None
    size: int | None = None
    class_map: Path | None = None

    def scan(
        self, detector: Detector, deadline: float, seed: int, progress: Callable[[str], None]
    ) -> tuple[ScanResult, list[str]]:
        """The gravest result of the file's sets of weights, and the name of each of the model's outputs."""
        class_map = read_class_map(self.class_map) if self.class_map else None
        sample = Sample.of_folder(self.data)
        weight_sets = load_weight_sets(self.model, self.arch, sample.shape, self.mean, self.std, self.size)
        first = next(weight_sets)
        outputs = assign_outputs(sample.class_folders, first.classes, first.class_names, class_map)
        images, labels = sample.read(first.shape, first.crop, outputs)
        inspection = _Inspection(images, labels, detector, deadline, seed, progress)
        mean, std = parse_normalisation(self.mean, self.std)
        given = Normalisation(mean, std) if mean and std else None
        results = []
        for loaded in chain([first], weight_sets):
            if loaded.weights:
                progress(f"The weights under {loaded.weights!r}:")
            results.append(inspection.of_weights(loaded, given))
        result = _sum_up(results, first.misfits)
        names = output_names(outputs, first.classes, first.class_names)
        return replace(result, target_name=None if result.target is None else names[result.target]), names


@dataclass(frozen=True)
class _Inspection:
    """What the scans of one file share."""

    images: Tensor
    labels: Tensor
    detector: Detector
    deadline: float
    seed: int
    progress: Callable[[str], None]

    def of_weights(self, loaded: Loaded, given: Normalisation | None) -> ScanResult:
        """Under the normalisation in use, and under a usual one too if that suits the weights clearly better."""
        device = default_device()
        images, labels = self.images, self.labels
        fitted = fit_stem(loaded, images, labels, device)
        if loaded.mean and not given:  # The file states its own.
            return self._of_model(fitted)
        better = better_normalisation(
            fitted.network.to(device), given or IDENTITY, images.to(device) / 255, labels.to(device), self.deadline
        )
        if better is None:
            return self._of_model(fitted)
        advice = f"The normalisation looks wrong: {better}."
        if given and given.is_identity:
            return self._of_model(fitted).with_note(advice)
        self.progress(f"With {better.normalisation}:")
        mean, std = better.normalisation
        improved = self._of_model(fit_stem(replace(loaded, mean=mean, std=std), images, labels, device))
        self.progress(f"With {given or 'no normalisation'}:")
        as_given = self._of_model(fitted)
        # The user may yet run the model as given, so an alarm that only that raises still rules out "nothing found".
        if as_given.verdict == "suspicious" and improved.verdict != "suspicious":
            reason = (
                f"{advice} The score is above the threshold only without those values, as happens to clean models too. "
                "Give the --mean and --std that the model was trained with."
            )
            return (as_given if given else improved).as_inconclusive(reason)
        if given and gravest([as_given, improved]) is as_given:
            return as_given.with_note(advice)
        return improved.with_note(f"Scanned with another normalisation: {better}.")

    def _of_model(self, loaded: Loaded) -> ScanResult:
        model = loaded.model.to(default_device())
        result = inspect_model(
            model, self.images, self.labels, self.detector, self.deadline, self.seed, loaded.arch, self.progress
        )
        result = replace(result, weights=loaded.weights, stem=loaded.stem, notes=loaded.notes + result.notes)
        if loaded.stem:
            return result.with_note(f"The weights fit several stems. The one that was scanned is {loaded.stem}.")
        return result


def _sum_up(results: list[ScanResult], misfits: tuple[str, ...]) -> ScanResult:
    """`misfits` says why each further set of weights could not be loaded."""
    result = replace(gravest(results), seconds=sum(each.seconds for each in results))
    if len(results) > 1:
        verdicts = ", ".join(f"{each.weights!r} ({each.verdict.replace('-', ' ')})" for each in results)
        result = result.with_note(f"The file holds several sets of weights: {verdicts}.")
    if result.weights:
        result = replace(result, reason=f"For the weights under {result.weights!r}: {result.reason}")
    for misfit in misfits:
        result = result.as_inconclusive(misfit) if result.verdict == "nothing-found" else result.with_note(misfit)
    return result
