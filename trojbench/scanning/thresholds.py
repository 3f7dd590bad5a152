"""The scores above which `scan` calls a model suspicious, and how they are measured."""

import math
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from pydantic import BaseModel, TypeAdapter

from trojbench import registry
from trojbench.api.defense import Defense
from trojbench.data.tables import Row, read_table
from trojbench.errors import InputError, validated

FEWEST_CLEAN_MODELS = 19
"""With fewer, a new clean model tops even the highest of their scores more than 5% of the time."""


class Threshold(BaseModel, frozen=True, allow_inf_nan=False):
    """A score, and how models that played no part in choosing it fared against it."""

    threshold: float
    version: int | None = None
    """Of the detector."""
    false_positives: int = 0
    clean_models: int = 0
    true_positives: int = 0
    poisoned_models: int = 0
    measured_on: str = ""

    @property
    def false_positive_rate(self) -> float | None:
        return self.false_positives / self.clean_models if self.clean_models else None


class Thresholds(BaseModel):
    defenses: dict[str, Threshold]


def stored_threshold(name: str, defense: Defense, file: Path | None = None) -> Threshold | str:
    """The threshold in `file`, or else in the one that ships; or why none applies."""
    source = file or files("trojbench_configs") / "thresholds.json"
    try:
        content = TypeAdapter(dict).validate_json(source.read_bytes())
    except (OSError, ValueError):
        raise InputError(f"Cannot read {source} as a file that `trojbench calibrate` wrote.") from None
    stored = validated(Thresholds, content, f"{source}: ").defenses.get(registry.label(name))
    if stored is None or (file is None and registry.is_reference(name)):
        return f"no threshold has been measured for {registry.label(name)}"
    if stored.version not in (None, defense.version):
        return f"the threshold was measured for version {stored.version} of {name}, and this is {defense.version}"
    if file is None and defense != type(defense)():
        return f"the threshold was measured at the default settings of {name}"
    return stored


def calibrate(fit: Sequence[Path], held_out: Sequence[Path], measured_on: str = "") -> Thresholds:
    """For each detector, the lowest threshold that is set for 5% false positives in every experiment of `fit`."""
    from trojbench.stats import roc

    if shared := {file.resolve() for file in fit} & {file.resolve() for file in held_out}:
        raise InputError(f"{shared.pop()} cannot both set the thresholds and be held out.")
    cuts = defaultdict(list)
    experiments: dict[tuple[Path, str], list[Row]] = defaultdict(list)
    for row in _rows(fit):
        experiments[row.file, row["experiment"]].append(row)
    for (file, _), rows in experiments.items():
        for name, (clean, _poisoned) in _scores(rows).items():
            if (file.parent / "detectors" / f"{name}.safetensors").is_file():
                continue  # A learnt detector's threshold is in that file.
            if len(clean) < FEWEST_CLEAN_MODELS:
                raise InputError(f"{file} has {len(clean)} clean models for {name}; 5% needs {FEWEST_CLEAN_MODELS}.")
            cuts[name].append(roc.threshold(np.array(clean)))
    measured = _scores(_rows(held_out))
    defenses = {}
    for name, threshold in sorted((name, max(values)) for name, values in cuts.items()):
        installed = registry.load("defenses", name) if name in registry.names("defenses") else None
        if not math.isfinite(threshold):
            continue
        clean, poisoned = measured[name]
        if not clean:
            raise InputError(f"The held-out tables have no clean model that {name} scanned.")
        defenses[name] = Threshold(
            threshold=threshold,
            version=installed and installed.version,
            false_positives=int(np.greater(clean, threshold).sum()),
            clean_models=len(clean),
            true_positives=int(np.greater(poisoned, threshold).sum()),
            poisoned_models=len(poisoned),
            measured_on=measured_on,
        )
    if not defenses:
        raise InputError("These tables hold no scores of a detector that works without a labelled zoo.")
    return Thresholds(defenses=defenses)


def _rows(tables: Sequence[Path]) -> list[Row]:
    return [row for file in tables for row in read_table(file, ("defense", "poisoned", "score"))]


def _scores(rows: Sequence[Row]) -> dict[str, tuple[list[float], list[float]]]:
    """The clean and the poisoned models' scores of each detector. A scan with no score ranks lowest."""
    scores: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for row in rows:
        try:
            score = float((row.optional("score") or "-inf").replace(",", "."))
        except ValueError:
            raise row.error(f"score must be a number, not {row['score']!r}.") from None
        # Left out: failed implants, and parts of a detector such as topo/topology, which `scan` cannot run.
        if "/" not in row["defense"] and (not row["admitted"] or row.truth("admitted")):
            scores[row["defense"]][row.truth("poisoned")].append(score)
    return scores
