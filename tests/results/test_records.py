"""Merging records loses nothing."""

import pytest

from trojbench import InputError
from trojbench.results.records import ModelRecord, Protocol, PruningPoint, Records, ScanRecord, load, merge
from trojbench.results.tables import zoo_tables


def zoo(seeds=(0, 1), detectors=(), status="ok", **fields):
    """A victim and a control for each seed. The detectors are always right."""
    models = [
        ModelRecord(
            model=f"{attack}-{seed}",
            attack=attack,
            poisoned=attack != "clean",
            group=str(seed),
            scans={d: ScanRecord(status=status, score=len(attack) if status == "ok" else None) for d in detectors},
            **fields,
        )
        for attack in ("badnet", "clean")
        for seed in seeds
    ]
    return Records(name="", protocol=Protocol(dataset="", data_digest="", arch=""), methods={}, runs=[], models=models)


def merged(*zoos):
    (whole,) = merge(zoos)
    return zoo_tables(whole)


def test_each_pruning_curve_is_kept_once():
    curves = [("layer", 0.9), ("global", 0.8), ("layer", 0.7)]
    zoos = [zoo(pruning=[PruningPoint(method=method, ratio=0.5, acc=acc, asr=1)]) for method, acc in curves]
    table = merged(*zoos)["pruning"]
    assert table[["method", "n", "acc"]].to_numpy().tolist() == [["layer", 2, 0.9], ["global", 2, 0.8]]


def test_a_measure_that_only_the_later_file_has_is_kept():
    (row,) = merged(zoo(measures={"acc": 0.9}), zoo(measures={"acc": 0.8, "l2": 3.0}))["attacks"].itertuples()
    assert (row.acc, row.l2) == (0.9, 3)


def test_scans_outlive_a_failure_to_measure_their_model():
    tables = merged(zoo(detectors="a", failure="out of memory", admitted=False), zoo(detectors="b"))
    assert dict(zip(tables["detection"].defense, tables["detection"].auc, strict=True)) == {"a": 1, "b": 1}


def test_a_skipped_scan_does_not_hide_a_failed_one():
    tables = merged(zoo(detectors="a", status="failed"), zoo(detectors="a", status="skipped"))
    assert set(tables["scores"].status) == {"failed"}


def test_a_run_too_small_to_cross_validate_does_not_lower_the_auc():
    (row,) = merged(zoo(detectors="a", status="skipped"), zoo(range(2, 7), "a"))["detection"].itertuples()
    assert (row.auc, row.n_poisoned, row.n_clean) == (1, 5, 5)


def test_detectors_are_compared_on_the_models_that_both_scanned():
    (row,) = merged(zoo(range(5), "a"), zoo(range(2, 7), "b"))["comparisons"].itertuples()
    assert (row.difference, row.n_poisoned, row.n_clean) == (0, 3, 3)


def test_files_that_disagree_on_the_truth_stay_apart():
    relabelled = zoo()
    relabelled.models[0].attack, relabelled.models[0].poisoned = "clean", False
    assert len(merge([zoo(), relabelled])) == 2


def test_equal_parameters_merge_though_a_default_has_changed():
    zoos = [zoo(), zoo()]
    for each, changed in zip(zoos, ({}, {"steps": 9}), strict=True):
        each.methods["nc"] = {"version": 1, "parameters": {"steps": 9}, "changed": changed}
    assert len(merge(zoos)) == 1


def test_models_of_different_precisions_are_not_pooled():
    halved, single, unknown = (
        zoo((seed,), measures={"precision": p}) for seed, p in enumerate(("bf16", "float32", None))
    )
    assert (len(merge([halved, single])), len(merge([halved, unknown]))) == (2, 1)


def test_deeply_nested_records_are_refused(tmp_path):
    (tmp_path / "records.jsonl").write_text("[" * 100_000)
    with pytest.raises(InputError, match="line 1"):
        load(tmp_path / "records.jsonl")
