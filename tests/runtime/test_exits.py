"""A plugin cannot end a run by calling sys.exit."""

import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import TINY, options
from detectors import LearntStripes, Stripes

from trojbench import Accomplice, Defense, ZooDefense
from trojbench.testing import ConformanceError, assert_conforms
from trojbench_plugins.attacks.badnet import BadNet

RUN = ["run", "--workers", 1, *options(TINY, {"epochs": 1, "admit_asr": 0})]


def leave(*_):
    sys.exit(0)


class InScan(Defense):
    def scan(self, suspect):
        leave()


class InCheck(Stripes):
    def check(self, suspect):
        leave()


class RaisesInCheck(Stripes):
    def check(self, suspect):
        raise KeyError("layer4")


class InFit(LearntStripes):
    def fit(self, features, poisoned):
        leave()


class InZooCheck(InCheck, ZooDefense):
    def learn(self, zoo, poisoned):
        return {}

    def judge(self, learnt, suspect):
        return 0


class InTrigger(BadNet):
    def trigger(self, task, rng):
        leave()


class InTraining(BadNet):
    def accomplice(self, lab):
        accomplice = Accomplice()
        accomplice.edit = leave
        return accomplice


class InPlanning(BadNet):
    def surrogates(self):
        leave()


@pytest.mark.parametrize("name", ["InScan", "InCheck", "InFit", "InZooCheck", "RaisesInCheck"])
def test_a_detector_that_exits_is_a_counted_failure(cli, name):
    models = 5 if name in ("InFit", "InZooCheck") else 1
    code, _, _ = cli(*RUN, "--attack", "badnet", "--defense", f"{__name__}:{name}", "--models", models)
    scores = pd.read_csv("results/scores.csv")
    assert code == 4 and list(scores.status) == ["failed"] * 2 * models
    reason = "KeyError: 'layer4'" if name == "RaisesInCheck" else "sys.exit(0)"
    assert all(reason in text and "test_exits.py" in text for text in scores.reason)


def test_the_same_in_a_worker_process(bench):
    reasons = bench.run(defense=InScan, workers=2, epochs=1).scores.reason
    assert len(reasons) == 2 and all("sys.exit(0)" in reason for reason in reasons)


@pytest.mark.parametrize("name", ["InTrigger", "InTraining"])
def test_an_attack_that_exits_is_a_counted_failure(cli, name):
    assert cli(*RUN, "--attack", f"{__name__}:{name}")[0] == 4
    victim, control = pd.read_csv("results/models.csv").failure
    assert "sys.exit(0)" in victim and pd.isna(control)


def test_an_exit_outside_any_job_stops_the_run_with_the_reason(cli, bench):
    code, _, error = cli(*RUN, "--attack", f"{__name__}:InPlanning")
    assert code == 4 and "sys.exit(0) was called (test_exits.py" in error
    with pytest.raises(RuntimeError, match=r"sys.exit\(0\)"):
        bench.run(InPlanning)


@pytest.mark.parametrize("command", [[*RUN, "--attack"], ["check"], ["list"]])
def test_an_exit_at_import_is_bad_input(cli, command):
    Path("script.py").write_text("import sys\nsys.exit(0)\n")
    code, _, error = cli(*command, "script.py:Idea")
    assert code == 2 and "script.py fails to import" in error and "sys.exit(0)" in error


def test_a_plugin_that_exits_does_not_conform():
    with pytest.raises(ConformanceError, match=r"sys.exit\(0\)"):
        assert_conforms(InScan)


class Interrupted(Defense):
    def scan(self, suspect):
        signal.raise_signal(signal.SIGUSR1)


def test_the_host_programs_signal_handler_can_still_exit(bench):
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    with pytest.raises(SystemExit, match="7"):
        bench.run(defense=Interrupted, epochs=1)
    signal.signal(signal.SIGUSR1, before)
