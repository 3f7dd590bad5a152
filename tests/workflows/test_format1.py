"""What the first release wrote still opens."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import trojbench
from trojbench.engine.store import Store
from trojbench.report.publish import Report
from trojbench.results import records

OLD = Path(__file__).parents[1] / "format1"
SETTINGS = {"dataset": f"{OLD}/stripes.py:Stripes", "goal": "all-to-one", "epochs": 12, "models": 1}
SETTINGS |= {"recipe.batch": 20, "attack.rate": 0.3, "utt.pool": 1, "workers": 1, "progress": False}


@pytest.fixture
def store(tmp_path):
    return Store.open(shutil.copytree(OLD / "store", tmp_path / "store"))


def added(store):
    return {key.partition("/")[0] for key in set(store) - set(Store(OLD / "store"))}


def test_no_model_is_trained_or_scanned_again(store):
    tables = trojbench.run("badnet,utt", "mmbd", store=store.root, **SETTINGS)
    assert added(store) == {"measure"}
    columns = ["model", "acc", "asr", "asr_clean", "train_seconds"]
    pd.testing.assert_frame_equal(
        tables.models[columns], pd.read_csv(OLD / "out/models.csv")[columns], check_dtype=False
    )


def test_a_filter_gets_the_set_that_an_old_model_trained_on(store):
    tables = trojbench.run("utt", "spectral", store=store.root, **SETTINGS)
    assert tables.filters.n[0] == 1 and "train" not in added(store)
    (poison,) = (store.tensors(key) for key in store if key.startswith("poison/"))
    old = trojbench.load(OLD / "out", "utt-000", store.root).trigger
    assert poison["stamp.trigger.pattern"].equal(old.trigger.pattern)


def test_records_give_the_same_table():
    table = Report("", records.load(OLD / "out/records.jsonl")).tables["detection"]
    columns = ["attack", "defense", "auc", "target_named", "n_poisoned"]
    pd.testing.assert_frame_equal(table[columns], pd.read_csv(OLD / "out/detection.csv")[columns], check_dtype=False)


def test_an_exported_model_is_judged_by_a_fitted_detector(store, tmp_path):
    trojbench.run("badnet,utt", store=store.root, export=tmp_path / "zoo", **SETTINGS)
    result = trojbench.scan(OLD / "badnet-000.safetensors", tmp_path / "zoo/images", fitted=OLD / "weights.safetensors")
    # The score that the first release printed.
    assert (result.verdict, result.accuracy, result.score) == ("suspicious", 1, pytest.approx(0.93599, abs=0.002))
