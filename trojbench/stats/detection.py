"""The detection statistics of one zoo."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from trojbench.records import ModelRecord, Records, ScanRecord
from trojbench.stats import means, roc
from trojbench.stats.anomaly import OUTLIER_INDEX
from trojbench.stats.folds import assign_folds

ALL = "all"
Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """One detector on one attack's admitted models and their controls."""

    attack: str
    defense: str
    models: Sequence[ModelRecord]
    left_out: int

    @cached_property
    def scans(self) -> list[ScanRecord]:
        return [model.scans[self.defense] for model in self.models]

    @cached_property
    def poisoned(self) -> np.ndarray:
        return np.array([model.poisoned for model in self.models], dtype=bool)

    @cached_property
    def obstacle(self) -> str | None:
        """Why there is no AUC."""
        if not self.poisoned.any():
            return "no poisoned model was admitted" if self.left_out else "no poisoned model"
        if self.poisoned.all():
            return "no clean model"
        if all(scan.status in ("failed", "skipped") for scan in self.scans):
            return self.scans[0].reason
        return None

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(part for scan in self.scans for part in scan.parts))

    def scores(self, part: str | None = None) -> np.ndarray:
        return ranked([scan.parts.get(part) if part else scan.score for scan in self.scans])


def ranked(scores: Sequence[float | None]) -> np.ndarray:
    return np.array([-np.inf if score is None else score for score in scores])


def controls_for(zoo: Records, victims: Sequence[ModelRecord]) -> list[ModelRecord]:
    kinds = {model.tuned for model in victims} or {False}
    return [model for model in zoo.models if not model.poisoned and model.tuned in kinds]


def trials(zoo: Records) -> Iterator[Trial]:
    attacks = zoo.attacks
    for attack in attacks if len(attacks) == 1 else [*attacks, ALL]:
        victims = [model for model in zoo.models if model.poisoned and attack in (model.attack, ALL)]
        for defense in zoo.defenses:
            models = [model for model in (*victims, *controls_for(zoo, victims)) if defense in model.scans]
            left_out = sum(model.poisoned and not model.admitted for model in models)
            # In merged records a detector may have met only some attacks; its `all` would not be comparable.
            if {model.attack for model in models if model.poisoned} == {model.attack for model in victims}:
                yield Trial(attack, defense, [model for model in models if model.admitted], left_out)


def _with_interval(scores: np.ndarray, poisoned: np.ndarray) -> Row:
    area = roc.auc(scores, poisoned)
    low, high = roc.auc_interval(area, int((~poisoned).sum()), int(poisoned.sum()))
    return {"auc": area, "auc_low": low, "auc_high": high}


def detection_rows(zoo: Records) -> Iterator[Row]:
    folds = assign_folds([model.group for model in zoo.models], [model.poisoned for model in zoo.models])
    fold_of = {model.model: fold for model, fold in zip(zoo.models, folds, strict=True)}
    for trial in trials(zoo):
        for part in (None, *trial.parts):
            scores, poisoned = trial.scores(part), trial.poisoned
            row: Row = {
                "attack": trial.attack,
                "defense": f"{trial.defense}/{part}" if part else trial.defense,
                "n_clean": int((~poisoned).sum()),
                "n_poisoned": int(poisoned.sum()),
                "failed": int(np.isinf(scores).sum()) - sum(scan.status == "skipped" for scan in trial.scans),
                "seconds": means.mean([scan.seconds for scan in trial.scans if scan.seconds is not None]),
                "left_out": trial.left_out,
                "note": trial.obstacle,
            }
            if not trial.obstacle:
                row |= _with_interval(scores, poisoned) | _accuracy_floor(trial)
                row |= _rates(scores, poisoned, np.array([fold_of[model.model] for model in trial.models]))
                row |= {} if part else _class_rates(trial)
            yield row


def _rates(scores: np.ndarray, poisoned: np.ndarray, folds: np.ndarray) -> Row:
    flags = roc.cross_flags(scores, poisoned, folds)
    if flags is None:
        return {"note": "too few controls to set a threshold"}
    right = (flags == poisoned) & np.isfinite(scores)
    return {"accuracy": right.mean(), "tpr": flags[poisoned].mean(), "fpr": flags[~poisoned].mean()}


def _accuracy_floor(trial: Trial) -> Row:
    errors = [-acc if isinstance(acc := model.measures.get("acc"), int | float) else None for model in trial.models]
    return {"auc_from_acc": roc.auc(ranked(errors), trial.poisoned)}


def _class_rates(trial: Trial) -> Row:
    row: Row = {}
    if any(scan.target is not None for scan in trial.scans):
        pairs = zip(trial.models, trial.scans, strict=True)
        row["target_named"] = means.mean(
            [s.target == m.target for m, s in pairs if m.poisoned and m.target is not None]
        )
    if any(scan.index is not None for scan in trial.scans):
        flags = ranked([scan.index for scan in trial.scans]) > OUTLIER_INDEX
        row |= {"index_tpr": flags[trial.poisoned].mean(), "index_fpr": flags[~trial.poisoned].mean()}
    return row


def aiv_rows(zoo: Records) -> Iterator[Row]:
    for trial in trials(zoo):
        if trial.attack != ALL and any(scan.index is not None for scan in trial.scans):
            values = [scan.aiv for scan in trial.scans if scan.aiv is not None]
            yield {
                "attack": trial.attack,
                "defense": trial.defense,
                "n": len(values),
                "aiv": means.mean(values),
                "aiv_sd": means.spread(values),
                "p_value": means.p_above(values, OUTLIER_INDEX),
            }


def unseen_rows(zoo: Records) -> Iterator[Row]:
    for trial in trials(zoo):
        if not trial.obstacle and any(trial.attack in scan.unseen for scan in trial.scans):
            scores = ranked([scan.unseen.get(trial.attack) for scan in trial.scans])
            yield {"attack": trial.attack, "defense": trial.defense, **_with_interval(scores, trial.poisoned)}


def comparison_rows(zoo: Records) -> Iterator[Row]:
    """Differences in AUC between detectors that scanned the same models, from one resampling of those models."""
    rivals: dict[tuple[str, tuple[str, ...]], list[Trial]] = {}
    for trial in trials(zoo):
        if not trial.obstacle:
            rivals.setdefault((trial.attack, tuple(model.model for model in trial.models)), []).append(trial)
    for (attack, _), same_models in rivals.items():
        groups, poisoned = np.array([model.group for model in same_models[0].models]), same_models[0].poisoned
        if len(same_models) < 2 or min(len(set(groups[kind])) for kind in (poisoned, ~poisoned)) < 2:
            continue
        weights = np.vstack([np.ones(len(groups)), roc.bootstrap_weights(groups, poisoned)])
        areas = {trial.defense: roc.weighted_auc(trial.scores(), poisoned, weights) for trial in same_models}
        for first, second in combinations(areas, 2):
            observed, *resampled = areas[first] - areas[second]
            low, high = np.quantile(resampled, [0.025, 0.975])
            yield {
                "attack": attack,
                "defense": first,
                "rival": second,
                "difference": observed,
                "low": low,
                "high": high,
            }
