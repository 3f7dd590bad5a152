"""Defenses ranked by their means over attacks, and over experiments if the table has several."""

from collections.abc import Sequence

import pandas as pd

from trojbench.results.detection import ALL
from trojbench.results.records import CLEAN

NOTABLE_AUC_FROM_ACC = 0.7
"""From here on, a detector may rank well by sensing lost accuracy alone."""


def whole_detectors(detection: pd.DataFrame) -> pd.DataFrame:
    """Without the rows for parts, such as `topo/topology`."""
    return detection[["/" not in defense for defense in detection.defense]] if len(detection) else detection


def detectors(detection: pd.DataFrame) -> pd.DataFrame:
    """On all attacks of an experiment together."""
    table = whole_detectors(detection)
    experiments = table.get("experiment", pd.Series("", table.index))  # One zoo's table has no such column.
    pooled = experiments.isin(experiments[table.attack == ALL])
    columns = ["auc", "auc_low", "auc_high", "auc_from_acc", "tpr", "fpr", "seconds"]
    return _ranked(table[(table.attack == ALL) | ~pooled], columns)


def mitigations(mitigation: pd.DataFrame) -> pd.DataFrame:
    columns = ["der", "asr_before", "asr", "acc_before", "acc", "seconds"]
    return _ranked(mitigation[mitigation.attack != CLEAN], columns)


def filters(table: pd.DataFrame) -> pd.DataFrame:
    return _ranked(table, ["auc", "tpr", "fpr", "seconds"])


def _ranked(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """By the first column. A mean over fewer `cases` is not comparable, so such defenses come last."""
    groups = (
        table.dropna(subset=columns[0]).set_index("defense")[list(columns)].astype(float).groupby(level=0, sort=False)
    )
    means = groups.mean().round(9).assign(cases=groups.size())
    return means.sort_values(["cases", columns[0]], ascending=False, kind="stable").reset_index()
