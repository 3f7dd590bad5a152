"""Makes the manual's examples small, after their options and settings have been validated as written."""

import re
from functools import wraps
from importlib import import_module

from trojbench.config import registry
from trojbench.engine.executors import Pool
from trojbench.workflows import benchmark
from trojbench_plugins.detectors.topo import Topological

LARGE_NETWORKS = re.compile(r"""(--arch |arch=")(resnet9|resnet18|resnet20)\b""")
MOST = {"steps": 16, "search_steps": 2, "inversion_steps": 2, "rounds": 1, "neurons": 16, "textures": 1, "levels": 2}
LEARNT = {"topo", "corr", "weights", "ulp"}


def with_small_networks(text):
    return LARGE_NETWORKS.sub(r"\1lenet5", text)


def shrink(monkeypatch, controls=None):
    plan, load_suite = benchmark.plan, benchmark.load_suite
    monkeypatch.setattr(benchmark, "make_pool", lambda executor, workers: Pool())
    monkeypatch.setattr(benchmark, "plan", lambda experiment, *rest: plan(_small(experiment, controls), *rest))
    monkeypatch.setattr(benchmark, "load_suite", lambda *arguments: _first_two(load_suite(*arguments)))
    monkeypatch.setattr("trojbench.workflows.auditing.models.MOST_EPOCHS", 4)
    analysis = import_module("trojbench_plugins.topology.measure")
    monkeypatch.setattr(analysis, "SAMPLE_SIZES", (32, 128))
    monkeypatch.setattr(analysis, "DETECTOR", Topological(variant="pooled", neurons=16))
    for name in registry.names("defenses"):
        method = registry.load("defenses", name)
        for step in {"scan", "repair"} & set(dir(method)):
            monkeypatch.setattr(method, step, _briefly(getattr(method, step)))


def _first_two(suite):
    del suite.experiments[2:]
    return suite


def _small(experiment, controls):
    # Cross-validation needs five models of each kind.
    models = min(experiment.models, 5 if LEARNT & set(map(str, experiment.defense)) else 1)
    changes = {"models": models, "controls": controls, "epochs": 2, "admit_acc": 0, "admit_asr": 0, "arch": "lenet5"}
    changes["set"] = experiment.set | {"recipe.batch": 32, "recipe.pgd_steps": 1}
    if "utt" in experiment.attack:
        changes["set"] |= {"utt.pool": 1, "utt.steps": 2}
    if experiment.dataset in registry.names("datasets"):
        changes["dataset"] = "manual_files:Bars"
    return experiment.model_copy(update=changes)


def _briefly(step):
    """The method keeps its stated parameters, so that its threshold still applies."""

    @wraps(step)
    def brief(method, suspect):
        fewer = {name: min(value, MOST[name]) for name, value in method if name in MOST}
        return step(method.model_copy(update=fewer), suspect)

    return brief
