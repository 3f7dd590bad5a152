"""A sweep over a number draws its curve."""

import numpy as np
import pytest
from conftest import IMPLANTS, TINY
from detectors import Stripes
from test_records import zoo

import trojbench
from trojbench.report.plots import sweep_curves
from trojbench.report.publish import Report
from trojbench.report.sweeps import sweeps
from trojbench.results import records
from trojbench.results.records import Run


def found(*experiments):
    zoos = [zoo() for _ in experiments]
    for number, (each, settings) in enumerate(zip(zoos, experiments, strict=True)):
        each.name, each.runs = str(number), [Run(command="run", settings={"set": settings}, versions={})]
    return [(sweep.settings, sweep.values, sweep.fixed) for sweep in sweeps(zoos)]


def test_numbers_are_ordered_even_if_typed_as_text():
    assert found({"x.r": "10"}, {"x.r": 2}, {}) == [(["x.r"], {"1": 2, "0": 10}, {})]


def test_settings_that_change_in_step_are_one_axis():
    assert found({"h": 2, "w": 2}, {"h": 4, "w": 4}) == [(["h", "w"], {"0": 2, "1": 4}, {})]


def test_a_grid_has_a_curve_for_each_value_of_the_other_setting():
    curves = found(*({"r": rate, "mode": mode} for mode in "ab" for rate in (1, 2)))
    assert curves == [(["r"], {"0": 1, "1": 2}, {"mode": "a"}), (["r"], {"2": 1, "3": 2}, {"mode": "b"})]


@pytest.mark.parametrize(
    "experiments",
    [({"seed": 1}, {"seed": 2}), ({"on": True}, {"on": False}), ({"r": 1, "net": "a"}, {"r": 2, "net": "b"})],
)
def test_other_differences_are_no_curve(experiments):
    assert found(*experiments) == []


def test_a_real_sweep_writes_its_curve_with_the_tables_numbers(tmp_path):
    (tmp_path / "suite.yaml").write_text("attack: badnet\ngrid: {attack.rate: [0.3, 0.01]}\n")
    settings = {name: value for name, value in (TINY | IMPLANTS).items() if name != "attack.rate"}
    settings |= {"models": 3, "admit_asr": 0, "defense": Stripes, "workers": 1, "progress": False}
    out = tmp_path / "out"
    tables = trojbench.sweep(tmp_path / "suite.yaml", store=tmp_path / "store", out=out, **settings)
    files = {suffix: (out / f"figures/curve-attack.rate.{suffix}").read_bytes() for suffix in ("pdf", "svg", "png")}
    assert files["pdf"].startswith(b"%PDF") and b"/Type3" not in files["pdf"] and b"<svg" in files["svg"]

    report = Report("", records.load(out / "records.jsonl"))
    ((_, figure),) = sweep_curves(next(sweeps(report.zoos)), report.tables, report.names)
    success, _, detection = figure.axes
    rows = tables.attacks[::-1]
    assert success.lines[0].get_xydata() == pytest.approx(np.array([[0.01, 0.3], rows.asr]).T)
    assert success.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(
        (rows.asr - rows.asr_sd).clip(0).min()
    )
    assert list(detection.lines[0].get_ydata()) == list(tables.detection.auc[::-1])
