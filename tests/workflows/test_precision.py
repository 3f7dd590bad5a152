"""One precision in a zoo, on a store that different machines share."""

from dataclasses import replace

import pytest
import torch

from trojbench.engine.job import with_ancestors

NEW, OLD = ("new", "bf16"), ("old", "float32")


@pytest.fixture
def plan_on(bench, monkeypatch):
    """The tiny network counts as a large one."""
    monkeypatch.setattr("trojbench.toolkit.kernels.SMALL_MODEL_WEIGHTS", 0)

    def plan(*machines, attack="badnet", **settings):
        monkeypatch.setattr("trojbench.engine.executors._this_machine", lambda: set(machines))
        return [member.model for member in bench.plan(attack, **settings).members]

    return plan


def pretend(bench, jobs, hardware="any"):
    for key in with_ancestors(jobs):
        bench.store.save(key, {"hardware": hardware}, {})


def unrecorded(jobs):
    return [replace(job, precision=None) for job in jobs]


def precisions(jobs):
    return {job.precision for job in with_ancestors(jobs).values()}


def test_a_zoo_begun_in_bf16_is_not_finished_in_float32(bench, plan_on):
    pretend(bench, plan_on(NEW, attack="tnn"))
    jobs = plan_on(OLD, attack="tnn,utt")
    assert precisions(jobs) == {"float32"} and not any(key in bench.store for key in with_ancestors(jobs))


def test_a_whole_zoo_is_reused_on_any_machine(bench, plan_on):
    pretend(bench, plan_on(NEW))
    assert precisions(plan_on(OLD)) == {"bf16"}


def test_a_mixed_cluster_trains_in_float32(plan_on):
    assert precisions(plan_on(NEW, OLD)) == {"float32"}


def test_unrecorded_models_are_reused_where_they_agree(bench, plan_on):
    first = unrecorded(plan_on(NEW))
    assert "precision" not in first[0].settings()
    pretend(bench, first, "new")
    assert [job.key for job in plan_on(OLD)] == [job.key for job in first]
    assert [job.precision for job in plan_on(NEW, attack="badnet,tb")] == [None, "bf16", None]
    assert precisions(plan_on(OLD, attack="badnet,tb")) == {"float32"}


def test_an_unrecorded_zoo_of_two_machines_is_mended(bench, plan_on):
    victim, control = unrecorded(plan_on(NEW))
    pretend(bench, [victim], "new")
    pretend(bench, [control], "old")
    assert [job.precision for job in plan_on(NEW)] == [None, "bf16"]
    assert [job.precision for job in plan_on(OLD)] == ["float32", None]


@pytest.mark.parametrize(("machine", "dtype"), [(NEW, torch.bfloat16), (OLD, torch.float32)])
def test_a_worker_trains_in_the_planned_precision(bench, plan_on, machine, dtype):
    member, seen = bench.prepare(plan_on(machine)[0]), set()
    member.model.network[-1].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    member.start_epoch()
    member.replay()
    assert seen == {dtype}


def test_the_precision_is_recorded(bench, plan_on, tmp_path):
    plan_on(NEW)
    bench.run("esb", out=tmp_path, epochs=1)
    assert (tmp_path / "records.jsonl").read_text().count('"precision":"bf16"') == 2


def test_small_models_are_float32_on_any_machine(bench, monkeypatch):
    monkeypatch.setattr("trojbench.engine.executors._this_machine", lambda: {NEW})
    job = bench.plan().members[0].model
    assert job.precision == "float32" and "precision" not in job.settings()
