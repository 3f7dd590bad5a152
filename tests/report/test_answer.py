"""The sentences with which a report opens, and the marks in its tables."""

import re

from conftest import TINY, options
from made_up import large_zoo
from test_records import zoo

from trojbench.report.formats import Cell
from trojbench.report.layouts import marked
from trojbench.report.publish import Report


def with_accuracies(poisoned, clean, seeds=range(10), detectors="a"):
    records = zoo(seeds, detectors)
    records.methods = {"badnet": {}, "a": {"title": "Alpha, the first detector"}}
    for model in records.models:
        model.measures = {"acc": poisoned, "asr": 0.9, "asr_clean": 0} if model.poisoned else {"acc": clean}
    return records


def test_it_spells_out_its_methods_and_measures():
    attack, detector = Report("", [with_accuracies(0.9, 0.9)]).answer
    assert attack.startswith("BadNets (badnet) planted a working backdoor in 10 of 10 models") and "of 90%" in attack
    assert detector.startswith("Alpha (a, the first detector) has an AUC of 1.00 (the area under the ROC curve")
    assert detector.endswith("better than chance.")


def test_two_models_prove_nothing():
    assert "too few models" in Report("", [with_accuracies(0.9, 0.9, seeds=range(2))]).answer[1]


def test_accuracy_that_beats_every_detector_stands_beside_the_ranking():
    records = with_accuracies(0.8, 0.9, detectors="ab")
    for model in records.models:
        model.scans["a"].score = 0
        model.scans["b"].score = model.poisoned and int(model.group) < 6
    report = Report("", [records])
    (table,) = (view for view in report.sections[0].views if view.name == "auc")
    assert report.answer[1].startswith("Of 2 detectors, b ranks first: it has an AUC of 0.80")
    for text in (report.answer[1], table.note):
        assert "accuracy alone reaches an AUC of 1.00, which beats every detector" in text
    assert [cell.text for cell in table.rows[-1]] == ["Accuracy alone", "1.00"]


def test_a_large_run_with_failures_still_takes_three_sentences():
    report = Report("", [large_zoo(attacks=6, detectors=5, repairs=3, filters=3)])
    text = " ".join(report.answer)
    assert len(re.findall(r"\.(?: |$)", text)) == 3 and len(text.split()) < 170
    assert "in 17 of 17 models" in text and "4 jobs failed; 3 scans gave no answer" in text
    mitigation = report.tables["mitigation"].query("attack != 'clean'")
    assert f"Of 3 repairs and retrainings, {mitigation.groupby('defense').der.mean().idxmax()} " in text


def test_the_terminal_gives_the_answer_before_any_table(cli):
    code, out, _ = cli("run", "--attack", "badnet", "--workers", 1, *options(TINY))
    results = out.partition("core(s).")[2].strip()
    assert code == 0 and results.startswith("BadNets (badnet) planted")
    assert results.index("ASR: attack success rate") == results.index("ASR")


def test_the_best_is_judged_as_printed_and_never_among_equals():
    def marks(*texts, best=max):
        return [bool(cell.mark) for cell in marked(list(map(Cell, texts)), best)]

    assert marks("0.90 ± 0.99", "", "10.00† (n=3)", "10.00 [1, 2]") == [False, False, True, True]
    assert marks("0.5", "-0.1", best=min) == [False, True]
    assert marks("1.00", "1.00") == [False, False]


def test_values_that_a_test_cannot_tell_from_the_best_are_italic():
    records = zoo(range(9))
    rates = {"a": [0.99, 0.98, 0.97], "b": [0.99, 0.93, 0.97], "c": [0.5, 0.52, 0.51]}
    for model, (attack, asr) in zip(records.models, [(a, x) for a in rates for x in rates[a]], strict=False):
        model.attack, model.measures = attack, {"asr": asr, "asr_clean": 0}
    (view,) = Report("", [records]).views
    assert [cell.mark for cell in view.rows[0][1:]] == ["best", "tied", ""]
