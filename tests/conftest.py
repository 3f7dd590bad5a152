import sys

import pytest
import torch
from hypothesis import settings

import trojbench
from trojbench.cli import main
from trojbench.config.experiment import Experiment
from trojbench.config.suites import merge
from trojbench.engine.executors import Pool
from trojbench.engine.job import Context
from trojbench.engine.scheduler import ProgressListener, Scheduler
from trojbench.engine.store import Store
from trojbench.workflows.plan import plan

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

TINY = {"dataset": "trojbench.data.toys:Bars", "arch": "trojbench.data.toys:tiny_network", "epochs": 2, "models": 1}
IMPLANTS = {"goal": "all-to-one", "epochs": 8, "recipe.lr": 0.03, "recipe.batch": 32, "attack.rate": 0.3}


class Bench:
    """Experiments of a few steps each, in a store of their own."""

    def __init__(self, folder):
        self.store = Store.open(folder / "store")
        self.context = Context(self.store, torch.device("cpu"))

    def plan(self, attack="badnet", **settings):
        return plan(Experiment(**merge(TINY, {"attack": attack}, settings)), self.store)

    def complete(self, *jobs):
        scheduler = Scheduler(self.store, Pool(), ProgressListener())
        scheduler.run(jobs)
        assert not scheduler.failures

    def prepare(self, job):
        """A training job's learner, before its first step."""
        self.complete(*job.parents, *job.inputs)
        return job.prepare(self.context)

    def run(self, attack="badnet", defense=(), **settings):
        options = {"store": self.store.root, "workers": 1, "progress": False}
        return trojbench.run(attack, defense, **(options | TINY | settings))


def _in_float32():
    return {("a test machine", "float32")}


@pytest.fixture(autouse=True)
def _on_the_cpu(request, monkeypatch):
    if "gpu" not in request.keywords:
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        # So that a zoo is planned alike on every processor.
        monkeypatch.setattr("trojbench.engine.executors._this_machine", _in_float32)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Returns its exit code, stdout and stderr."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TROJBENCH_STORE", str(tmp_path / "store"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["trojbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return (exit.value.code, *capsys.readouterr())

    return call


def options(*layers):
    """Settings as command-line arguments."""
    return [word for layer in layers for name, value in layer.items() for word in ("--set", f"{name}={value}")]


def without_timings(table):
    return table.drop(columns=["seconds", "train_seconds"], errors="ignore")
