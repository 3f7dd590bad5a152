"""A report's words agree with its numbers."""

import pandas as pd
import pytest
from test_records import merged, zoo

from trojbench.report import reading
from trojbench.report.views import aiv_view
from trojbench.toolkit import digits


def first_sentence(*zoos):
    return reading.read(zoos[0], merged(*zoos))[0]


def measures(**on_control):
    return {"acc": 0.9, "asr": 0.996, "asr_clean": 0.29, **on_control}


def test_a_trigger_is_called_adversarial_only_above_the_base_rate():
    assert first_sentence(zoo(measures=measures(asr_no_trigger=0.22))) == (
        "badnet misleads on 99.6% of triggered images, against 29% with no poisoning and 22% with no trigger either."
    )
    assert "adversarial example" in first_sentence(zoo(measures=measures(asr_no_trigger=0.01)))


def test_no_claim_is_made_where_a_model_lacks_the_base_rate():
    old, new = zoo(measures=measures()), zoo([2], measures=measures(asr_no_trigger=0.01))
    for zoos in ([old], [old, new]):
        assert first_sentence(*zoos).endswith("against 29% with no poisoning.")


def test_the_base_rate_is_the_controls_on_plain_images(bench):
    planned = bench.plan(goal="all-to-one", target=1, epochs=1, **{"recipe.lr": 1e-5})
    job = planned.members[0].measure
    bench.complete(job)
    images, labels = job.model.data.split("test")
    answers = job.control.open(bench.context)[0](images[labels != 1] / 255).argmax(1)
    expected = float((answers == 1).float().mean())
    assert expected > 0 and bench.store.result(job.key)["asr_no_trigger"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [
        (0.5004, 1.0, "0.5004 to 1.00, is above 0.5"),
        (0.496, 1.0, "0.496 to 1.00, includes 0.5"),
        (0.1, 0.497, "0.10 to 0.497, is below 0.5"),
        (0.5 + 1e-12, 1.0, "0.50 to 1.00, includes 0.5"),
    ],
)
def test_an_intervals_digits_bear_out_its_verdict(low, high, words):
    records = zoo(detectors="a")
    tables = merged(records)
    tables["detection"] = tables["detection"].assign(auc_low=low, auc_high=high)
    assert words in reading.read(records, tables)[0]


def test_a_dagger_never_stands_beside_a_p_value_of_five_percent():
    row = {"attack": "x", "defense": "d", "n": 3, "aiv": 3, "aiv_sd": 1, "p_value": 0.0496, "command": ""}
    assert aiv_view({"aiv": pd.DataFrame([row])}).rows[0][1].text == "3.00 ± 1.00† (n=3, p=0.0496)"


def test_digits_show_on_which_side_a_value_lies():
    assert digits.with_interval(0.1, -0.003, 0.2, null=0) == "0.10 [-0.003, 0.20]"
    assert [digits.percent(share) for share in (0, 0.002, 0.5, 0.9996, 1)] == ["0%", "0.2%", "50%", "99.96%", "100%"]
