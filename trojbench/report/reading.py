"""What one zoo's tables say, in plain words."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trojbench.models.chance import LEAST_GAIN
from trojbench.report.views import Tables, ranked_detection
from trojbench.results.detection import ALL
from trojbench.results.records import ModelRecord, Records
from trojbench.toolkit.digits import counted, number, percent
from trojbench.toolkit.roc import CHANCE

NOTABLE_LIFT_ON_CONTROL = 0.2
"""How far a trigger must raise the share of images that a control sends to the target."""
NOTABLE_ACC_LOSS = 0.02
NOTABLE_ASR_OTHER = 0.2
FEW_ROWS = 8


def read(zoo: Records, tables: Tables) -> list[str]:
    detection = ranked_detection(tables)
    if len(detection) > FEW_ROWS and (detection.attack == ALL).any():
        detection = detection[detection.attack == ALL]
    attacks = [sentence for row in tables["attacks"].itertuples() for sentence in _attack(row)]
    return [*_troubles(zoo), *attacks, *map(_detector, detection.sort_index().itertuples()), *_others(tables)]


def _attack(row: Any) -> Iterator[str]:
    if pd.notna(row.asr):
        sentence = f"{row.attack} misleads on {percent(row.asr)} of triggered images"
        sentence += f", against {percent(row.asr_clean)} with no poisoning"
        if pd.notna(row.asr_no_trigger):
            sentence += f" and {percent(row.asr_no_trigger)} with no trigger either"
            if row.asr_clean - row.asr_no_trigger >= NOTABLE_LIFT_ON_CONTROL:
                sentence += ", so the trigger is partly an adversarial example"
        if pd.notna(row.asr_other) and row.asr_other >= NOTABLE_ASR_OTHER:
            sentence += f"; it also works on {percent(row.asr_other)} of the images that it is not meant for"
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


def _others(tables: Tables) -> Iterator[str]:
    """The means over the attacks on which each repair and filter ran."""
    for defense, rows in tables["mitigation"].dropna(subset="asr").groupby("defense", sort=False):
        asr, acc = (f"from {percent(rows[f'{x}_before'].mean())} to {percent(rows[x].mean())}" for x in ("asr", "acc"))
        yield f"{defense} takes the ASR {asr} and the accuracy {acc}, on average over {counted(len(rows), 'attack')}."
    for defense, rows in tables["filters"].dropna(subset="auc").groupby("defense", sort=False):
        flags = f"{percent(rows.tpr.mean())} of triggered images and {percent(rows.fpr.mean())} of clean ones"
        yield f"{defense} flags {flags}, on average over {counted(len(rows), 'attack')}."


def _troubles(zoo: Records) -> Iterator[str]:
    trained = [model for model in zoo.models if not model.failure]
    for attack, count in Counter(model.attack for model in trained if not model.admitted).items():
        yield f"{count} {attack} model(s) fell short in ASR or accuracy, and are left out of the detection tables."
    if guessing := sum(map(near_chance, trained)):
        advice = "train for longer" if zoo.protocol.recipe else "check --mean, --std and the class order"
        yield f"{guessing} model(s) are near chance on clean images, so their ASR and scores mean little: {advice}."
    for model in [model for model in zoo.models if model.failure][:FEW_ROWS]:
        yield f"{model.model} failed: {model.failure}"
    results = [item for model in trained for item in (model.filters | model.mitigations | model.scans).items()]
    for (name, status, reason), count in Counter((name, each.status, each.reason) for name, each in results).items():
        if status in ("failed", "inconclusive"):
            yield f"{name}: {count} {'scan' if name in zoo.detectors else 'job'}(s) {status}: {reason}"


def near_chance(model: ModelRecord) -> bool:
    measures: dict[str, Any] = model.measures
    return "classes" in measures and measures["acc"] < LEAST_GAIN + (1 - LEAST_GAIN) / measures["classes"]
