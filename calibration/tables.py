"""A row for each model, and the error rates that follow for each trait."""

import json
from collections.abc import Sequence

import pandas as pd

from calibration.scans import Inspection
from calibration.training import OrdinaryModel
from trojbench.api.method import identity
from trojbench.engine.store import Store

TRAITS = [
    *("network", "dataset", "classes", "imbalance", "steps", "optimiser", "label_noise", "label_smoothing", "pgd"),
    *("clean_images", "kind", "attack", "one_to_one"),
]


def is_admitted(model: OrdinaryModel, store: Store) -> bool:
    """A trigger must work, and on a model that does not give the target anyway."""
    measures = store.result(model.key)
    return model.problem.plan.attack == "clean" or (measures["asr"] >= 0.8 and measures["asr_untriggered"] <= 0.5)


def score_table(scans: Sequence[Inspection], store: Store) -> pd.DataFrame:
    """In the form that `trojbench calibrate` reads."""
    rows = []
    for scan in scans:
        plan, task, admitted = scan.model.problem.plan, scan.model.problem.task, is_admitted(scan.model, store)
        row = {"defense": scan.name, "poisoned": int(plan.attack != "clean"), "admitted": int(admitted)}
        row |= {**dict(plan), "trigger": " ".join(map(str, plan.trigger.values()))}
        row |= store.result(scan.model.key) | (
            {"target": task.target, "source": task.source} if row["poisoned"] else {}
        )
        rows.append(row | (store.result(scan.key) if admitted else {}))
    rows[0]["settings"] = json.dumps(identity(scans[0].defense))
    return pd.DataFrame(rows).convert_dtypes()


def summary(scores: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """An inconclusive scan counts as not flagged."""
    scores = scores[scores.admitted == 1]
    clean, flagged, silent = scores.poisoned == 0, (scores.score > threshold).fillna(False), scores.score.isna()
    counts = pd.DataFrame(
        {
            "clean": clean,
            "clean_flagged": clean & flagged,
            "clean_inconclusive": clean & silent,
            "backdoored": ~clean,
            "backdoored_flagged": ~clean & flagged,
            "target_named": ~clean & flagged & (scores.predicted_target == scores.target).fillna(False),
            "backdoored_inconclusive": ~clean & silent,
        }
    ).astype(int)
    groups = {"all": pd.Series("", scores.index), "network on data": scores.network + " on " + scores.dataset}
    groups |= {trait: scores[trait] for trait in TRAITS}
    sums = {trait: counts.groupby(values).sum() for trait, values in groups.items()}
    return pd.concat(sums, names=["trait", "value"]).reset_index()
