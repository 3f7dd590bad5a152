import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from trojbench.results import detection, means
from trojbench.results.folds import assign_folds, shortfall
from trojbench.results.records import ModelRecord, Protocol, Records, ScanRecord
from trojbench.results.tables import zoo_tables
from trojbench.toolkit import roc
from trojbench.toolkit.anomaly import anomaly_indices, gap_to_median

scores = st.lists(st.integers(-5, 5), min_size=2, max_size=20)


def labelled(clean, poisoned):
    return np.array([*clean, *poisoned], dtype=float), np.arange(len(clean) + len(poisoned)) >= len(clean)


def zoo_of(clean, poisoned):
    """Each entry maps a detector to its score."""
    models = [
        ModelRecord(
            model=f"{attack}{number}",
            attack=attack,
            poisoned=attack != "clean",
            group=str(number),
            scans={name: ScanRecord(score=s, status="inconclusive" if s is None else "ok") for name, s in row.items()},
        )
        for attack, rows in (("clean", clean), ("patch", poisoned))
        for number, row in enumerate(rows)
    ]
    return Records(name="", protocol=Protocol(dataset="", data_digest="", arch=""), methods={}, runs=[], models=models)


def test_anomaly_index_uses_the_true_median():
    assert anomaly_indices([10, 14, 15, 17, 18, 21])[0] == pytest.approx(2.023, abs=1e-3)


def test_ties_give_no_nan_and_no_infinity():
    assert not anomaly_indices([50] * 10).any()
    indices = anomaly_indices([50] * 9 + [5])
    assert 2 < indices[-1] < np.inf and not indices[:-1].any()


def test_with_two_classes_the_index_is_constant_but_the_score_is_not():
    for pair in ([1, 2], [3, 900]):
        assert anomaly_indices(pair) == pytest.approx(0.674, abs=1e-3)
    assert gap_to_median([3, 900]) > gap_to_median([1, 2])


@pytest.mark.parametrize(("classes", "expected"), [(10, 0.33), (43, 0.64)])
def test_index_above_two_flags_many_clean_models(classes, expected):
    draws = np.random.default_rng(0).normal(size=(3000, classes))
    assert np.mean([anomaly_indices(row)[row.argmax()] > 2 for row in draws]) == pytest.approx(expected, abs=0.03)


def test_one_sided_t_test():
    values = 3.08 + 0.65 * stats.zscore(np.arange(10), ddof=1)
    assert means.p_above(values, 2) == pytest.approx(0.0003, abs=5e-5)
    assert means.p_above(values, 2) == pytest.approx(stats.ttest_1samp(values, 2, alternative="greater").pvalue)
    assert means.p_above([3], 2) is None


def test_a_few_equal_values_prove_little():
    assert means.p_above([7.98, 7.98], 2) == stats.binomtest(2, 2, alternative="greater").pvalue
    assert means.p_differ([1, 1, 1], [0.99, 0.99, 0.99]) == pytest.approx(stats.fisher_exact([[3, 0], [0, 3]]).pvalue)


def test_best_cells_follow_welchs_test():
    samples = {"a": [0.99, 0.98, 0.97], "b": [0.99, 0.93, 0.97], "c": [0.5, 0.52, 0.51]}
    assert means.p_differ(samples["a"], samples["b"]) == pytest.approx(
        stats.ttest_ind(samples["a"], samples["b"], equal_var=False).pvalue
    )
    assert means.tied_with_best(samples) == {"a", "b"}
    assert means.tied_with_best({"a": [1, 1], "b": [1, 1]}) == {"a", "b"}
    assert means.tied_with_best(samples | {"lone": [1.0]}) == set()


@given(scores, scores)
def test_auc_and_curve_match_scikit_learn(clean, poisoned):
    values, labels = labelled(clean, poisoned)
    assert roc.auc(values, labels) == pytest.approx(roc_auc_score(labels, values))
    assert np.allclose(roc.curve(values, labels), roc_curve(labels, values, drop_intermediate=False)[:2])


def test_threshold_gives_about_five_percent_false_positives():
    rng, poisoned = np.random.default_rng(0), np.zeros(50, dtype=bool)
    rates = [roc.cross_flags(rng.normal(size=50), poisoned, np.arange(50) % 5).mean() for _ in range(300)]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.01)


@given(st.lists(st.tuples(st.sampled_from("abcdefghijklmnop"), st.booleans()), min_size=1, max_size=60))
def test_folds_keep_groups_whole_and_hold_both_kinds(models):
    groups, poisoned = zip(*models, strict=True)
    folds = assign_folds(groups, poisoned)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    if not shortfall(groups, poisoned):
        assert len(set(zip(folds, poisoned, strict=True))) == 10


def test_no_clean_model_gives_a_reason_and_no_auc():
    (row,) = detection.detection_rows(zoo_of([], [{"d": 1}, {"d": 2}]))
    assert "auc" not in row and row["note"] == "no clean model"


def test_inconclusive_scans_are_counted_and_ranked_lowest():
    (row,) = detection.detection_rows(zoo_of([{"d": -9}, {"d": -8}], [{"d": None}, {"d": 5}]))
    assert (row["failed"], row["auc"]) == (1, 0.5)


def test_an_auc_below_half_is_not_flipped():
    (row,) = detection.detection_rows(zoo_of([{"d": 2}, {"d": 3}], [{"d": 0}, {"d": 1}]))
    assert row["auc"] == 0


def test_paired_comparison_cancels_what_detectors_share():
    rng = np.random.default_rng(0)
    clean, poisoned = ([{"a": s, "b": 2 * s, "coin": rng.normal()} for s in rng.normal(m, size=30)] for m in (0, 2))
    for models in (clean, poisoned):
        for model, other in zip(models, reversed(models), strict=True):
            model["unpaired"] = other["a"]
    rows = {(row["defense"], row["rival"]): row for row in detection.comparison_rows(zoo_of(clean, poisoned))}
    assert rows["a", "b"]["difference"] == 0 and rows["a", "unpaired"]["difference"] == pytest.approx(0)
    assert 0 < rows["a", "b"]["high"] < 0.9 * rows["a", "unpaired"]["high"]
    assert 0 < rows["a", "coin"]["low"] < rows["a", "coin"]["difference"] < rows["a", "coin"]["high"]


def test_scores_carry_their_detectors_settings_once():
    zoo = zoo_of([{"d": 0}], [{"d": 1}])
    zoo.methods["d"] = {"version": 2, "parameters": {"steps": 10, "batch": 4}, "changed": {"steps": 10}}
    zoo.models[0].scans["d"].parts["half"] = 0.5
    scores = zoo_tables(zoo)["scores"]
    assert list(scores.defense) == ["d", "d/half", "d"]
    assert list(scores.settings.fillna("")) == ['{"parameters":{"batch":4,"steps":10},"version":2}', "", ""]
