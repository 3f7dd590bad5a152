"""The tables of the topological study."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from trojbench_plugins.components.correlations.persistence import Diagram
from trojbench_plugins.topology.gaussians import Outcome
from trojbench_plugins.topology.measure import Shape, bottleneck

GROUPS = ("clean", "poisoned")
TESTED = ("mean_h0_death", "max_h1_persistence", "mean_edge_layers", "longest_edge_layers")
COMPARED_MODELS = 10
"""Of each group, since the number of pairs grows with its square."""


def max_h1_persistence(diagram: Diagram) -> float:
    return float((diagram.h1[:, 1] - diagram.h1[:, 0]).max(initial=0))


def select(shapes: Sequence[Shape], inputs: str, group: str) -> list[Shape]:
    return [shape for shape in shapes if (shape.inputs, shape.group) == (inputs, group)]


def kinds_of_input(shapes: Sequence[Shape]) -> list[str]:
    return list(dict.fromkeys(shape.inputs for shape in shapes))


def models(shapes: Sequence[Shape]) -> pd.DataFrame:
    rows = []
    for shape in shapes:
        lengths = pd.Series(shape.edge_lengths(), dtype=float)
        deaths = pd.Series(shape.diagram.h0[:, 1])
        values = deaths.mean(), max_h1_persistence(shape.diagram), lengths.mean(), lengths.max()
        rows.append((shape.model, shape.group, shape.inputs, len(shape.layers), *values))
    return pd.DataFrame(rows, columns=["model", "group", "inputs", "neurons", *TESTED])


def two_sample_tests(per_model: pd.DataFrame) -> pd.DataFrame:
    """Welch's two-sided t-test, where both groups have two models or more."""
    rows = []
    for inputs, table in per_model.groupby("inputs", sort=False):
        for feature in TESTED:
            clean, poisoned = (table.loc[table["group"] == group, feature].dropna() for group in GROUPS)
            if min(len(clean), len(poisoned)) < 2:
                continue
            # scipy warns when a group has no spread, which is usual for whole numbers of layers.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                test = stats.ttest_ind(poisoned, clean, equal_var=False)
            rows.append(
                {"inputs": inputs, "feature": feature, "n_clean": len(clean), "n_poisoned": len(poisoned)}
                | {"clean": clean.mean(), "clean_sd": clean.std()}
                | {"poisoned": poisoned.mean(), "poisoned_sd": poisoned.std()}
                | {"t": test.statistic, "p_value": test.pvalue}
            )
    return pd.DataFrame(rows)


def bottleneck_distances(shapes: Sequence[Shape]) -> pd.DataFrame:
    rows = []
    for inputs in kinds_of_input(shapes):
        compared = [shape for group in GROUPS for shape in select(shapes, inputs, group)[:COMPARED_MODELS]]
        for first, second in combinations(compared, 2):
            pair = f"within {first.group}" if first.group == second.group else "between"
            rows += [(inputs, name, pair, gap) for name, gap in _gaps(first.diagram, second.diagram).items()]
    return _summarise(rows, ["inputs", "homology", "pairs"])


def convergence(shapes: Sequence[Shape]) -> pd.DataFrame:
    rows = [
        (shape.group, name, size, gap)
        for shape in shapes
        for size, sampled in shape.convergence.items()
        for name, gap in _gaps(sampled, shape.diagram).items()
    ]
    return _summarise(rows, ["group", "homology", "samples"])


def gaussian_example(outcomes: Mapping[str, Outcome]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "network": name,
            "error_on_correct_labels": outcome.correct_error,
            "error_on_poisoned_labels": outcome.poisoned_error,
            "max_h1_persistence": max_h1_persistence(outcome.diagram),
            "h1_bottleneck_to_clean": bottleneck(outcome.diagram.h1, outcomes["clean"].diagram.h1),
        }
        for name, outcome in outcomes.items()
    )


def _gaps(first: Diagram, second: Diagram) -> dict[str, float]:
    return {"H0": bottleneck(first.h0, second.h0), "H1": bottleneck(first.h1, second.h1)}


def _summarise(rows: Sequence[tuple], keys: list[str]) -> pd.DataFrame:
    gaps = pd.DataFrame(rows, columns=[*keys, "gap"]).astype({"gap": np.float64})
    return gaps.groupby(keys)["gap"].agg(n="count", bottleneck="mean", bottleneck_sd="std").reset_index()
