"""Skipped without a GPU."""

import pytest
import torch

from trojbench import registry
from trojbench.harness.job import Context
from trojbench.training.cohort import fit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

TOLERANCE = 0.02
"""On the softmax outputs, between a graphed cohort and one model at a time on the plain path."""


@pytest.mark.parametrize("training", ["standard", "pgd"])
@pytest.mark.parametrize("attack", [name for name in registry.names("attacks") if name != "esb"])
def test_graphs_match_the_plain_path(bench, monkeypatch, attack, training):
    context = Context(bench.store, torch.device("cuda:0"))
    settings = {"arch": "lenet5", "models": 2, "epochs": 6, "training": training, "recipe.crop": 1, "recipe.lr": 0.001}
    jobs = [member.model for member in bench.plan(attack, **settings).members[:2]]
    bench.complete(*(parent for job in jobs for parent in job.parents))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    graphed = [job.prepare(context) for job in jobs]
    fit(graphed)
    monkeypatch.setenv("TROJBENCH_CUDA_GRAPHS", "0")
    images = jobs[0].blueprint.data.split("test")[0].cuda() / 255
    for job, member in zip(jobs, graphed, strict=True):
        plain = job.prepare(context)
        fit([plain])
        assert member.replay.graph is not None and plain.replay.graph is None
        assert (member.model(images).softmax(1) - plain.model(images).softmax(1)).abs().max() < TOLERANCE


@pytest.mark.parametrize("training", ["standard", "pgd"])
def test_a_reused_graph_matches_a_new_one(bench, monkeypatch, training):
    context = Context(bench.store, torch.device("cuda:0"))
    settings = {"arch": "lenet5", "models": 3, "epochs": 6, "training": training, "recipe.crop": 1, "recipe.lr": 0.001}
    jobs = [member.model for member in bench.plan(**settings).members]
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    fresh = [job.run(context).tensors for job in jobs]
    monkeypatch.setenv("TROJBENCH_CUDA_GRAPHS", "reuse")
    for job, expected in zip(jobs, fresh, strict=True):
        torch.testing.assert_close(job.run(context).tensors, expected, atol=1e-3, rtol=0)


def test_every_method_runs_through_the_harness(bench):
    tables = bench.run("badnet,esb", registry.names("defenses"), arch="lenet5", models=5, admit_asr=0, pruning="fine")
    assert "failed" not in set(tables.scores.status) and len(tables.pruning) == 20
    assert set(tables.models.hardware) == {torch.cuda.get_device_name(0)}
