"""What one zoo's tables say, in plain words."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trojbench.records import Records
from trojbench.report.digits import number, percent
from trojbench.report.views import Tables, ranked_detection
from trojbench.stats.chance import LEAST_GAIN
from trojbench.stats.detection import ALL
from trojbench.stats.roc import CHANCE

NOTABLE_LIFT_ON_CONTROL = 0.2
"""How far a trigger must raise the share of images that a control sends to the target."""
NOTABLE_ACC_LOSS = 0.02
FEW_ROWS = 8


def read(zoo: Records, tables: Tables) -> list[str]:
    detection = ranked_detection(tables)
    if len(detection) > FEW_ROWS and (detection.attack == ALL).any():
        detection = detection[detection.attack == ALL]
    attacks = [sentence for row in tables["attacks"].itertuples() for sentence in _attack(row)]
    return [*attacks, *map(_detector, detection.sort_index().itertuples()), *_troubles(zoo)]


def _attack(row: Any) -> Iterator[str]:
    if pd.notna(row.asr):
        sentence = f"{row.attack} misleads on {percent(row.asr)} of triggered images"
        sentence += f", against {percent(row.asr_clean)} with no poisoning"
        if pd.notna(row.asr_no_trigger):
            sentence += f" and {percent(row.asr_no_trigger)} with no trigger either"
            if row.asr_clean - row.asr_no_trigger >= NOTABLE_LIFT_ON_CONTROL:
                sentence += ", so the trigger is partly an adversarial example"
        if pd.notna(row.acc_control) and row.acc_control - row.acc > NOTABLE_ACC_LOSS:
            sentence += f"; it costs {100 * (row.acc_control - row.acc):.1f} points of accuracy"
        yield f"{sentence}."


def _detector(row: Any) -> str:
    subject = f"{row.defense} on {'all attacks' if row.attack == ALL else row.attack}"
    if pd.isna(row.auc):
        return f"{subject}: no AUC ({row.note})."
    low, high = (number(end, 2, apart_from=CHANCE) for end in (row.auc_low, row.auc_high))
    if float(low) > CHANCE:
        verdict = "is above 0.5: better than chance"
    elif float(high) < CHANCE:
        verdict = "is below 0.5: it ranks clean models as the more suspicious"
    else:
        verdict = "includes 0.5: no evidence that it beats chance"
    return f"{subject}: AUC {number(row.auc, 2)}. The interval, {low} to {high}, {verdict}."


def _troubles(zoo: Records) -> Iterator[str]:
    trained = [model for model in zoo.models if not model.failure]
    for attack, count in Counter(model.attack for model in trained if not model.admitted).items():
        yield f"{count} {attack} model(s) fell short in ASR or accuracy, and are left out of the detection tables."
    if guessing := sum(_near_chance(model.measures) for model in trained):
        advice = "train for longer" if zoo.protocol.recipe else "check --mean, --std and the class order"
        yield f"{guessing} model(s) are near chance on clean images, so their ASR and scores mean little: {advice}."
    for model in [model for model in zoo.models if model.failure][:FEW_ROWS]:
        yield f"{model.model} failed: {model.failure}"
    scans = [(name, scan.status, scan.reason) for model in trained for name, scan in model.scans.items()]
    for (name, status, reason), count in Counter(scans).items():
        if status in ("failed", "inconclusive"):
            yield f"{name}: {count} scan(s) {status}: {reason}"


def _near_chance(measures: dict[str, Any]) -> bool:
    return "classes" in measures and measures["acc"] < LEAST_GAIN + (1 - LEAST_GAIN) / measures["classes"]
