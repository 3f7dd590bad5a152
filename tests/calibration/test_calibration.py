"""The calibration suite, and the thresholds that ship."""

import pandas as pd
import pytest
import torch

from calibration.__main__ import RESULTS, ROOT, shipped_thresholds
from calibration.kinds import GROUPS, plans
from calibration.networks import NETWORKS
from calibration.problem import Problem
from calibration.scans import Inspection
from calibration.tables import score_table, summary
from calibration.training import OrdinaryModel
from trojbench.config import registry
from trojbench.data.cache import prepare


def test_the_shipped_thresholds_follow_from_the_published_scores():
    thresholds = shipped_thresholds()
    assert (ROOT / "configs" / "thresholds.json").read_text() == thresholds.as_json()
    rates = summary(pd.read_csv(RESULTS / "held-out.csv"), thresholds.defenses["multiprobe"].threshold)
    assert (RESULTS / "summary.csv").read_text() == rates.to_csv(index=False)


@pytest.mark.parametrize("part", GROUPS)
def test_every_planned_model_is_published(part):
    columns = ["network", "dataset", "attack", "number", "classes", "steps", "clean_images"]
    planned = [[getattr(plan, column) for column in columns] for plan in plans(part)]
    assert pd.read_csv(RESULTS / f"{part}.csv")[columns].to_numpy().tolist() == planned


def test_no_held_out_network_sets_the_threshold():
    fit, held_out = ({plan.network for plan in plans(part)} for part in GROUPS)
    assert not fit & held_out and fit | held_out == set(NETWORKS)


def test_a_model_is_unbalanced_poisoned_trained_and_scanned_as_planned(bench):
    data = prepare("mnist5k", None, bench.store.data)
    plain = {"steps": 200, "optimiser": "adam", "pgd": False, "augmented": False, "label_noise": 0, "one_to_one": False}
    changes = {
        "classes": 3,
        "imbalance": 4,
        "attack": "patch",
        "trigger": {"height": 5, "width": 5},
        "clean_images": 20,
    }
    problem = Problem(next(plans("fit")).model_copy(update=plain | changes), data)
    clean = Problem(problem.plan.model_copy(update={"attack": "clean"}), data)
    assert torch.bincount(clean.training_set()[1]).tolist() == [400, 100, 100]
    assert len(problem.clean_images()[1]) == 60

    scan = Inspection(OrdinaryModel(problem), "multiprobe", registry.create("defenses", "multiprobe"))
    bench.complete(scan)
    (row,) = score_table([scan], bench.store).itertuples()
    assert (row.admitted, row.kind, row.predicted_target) == (1, "small MLPs of 3 to 9 classes", row.target)
    assert row.asr > 0.95 > 0.1 > row.asr_untriggered
