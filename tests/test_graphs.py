"""Replayed steps without a GPU: a tape of kernel calls stands in for the CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trojbench import hardware, registry
from trojbench.harness.train import Train
from trojbench.training.reuse import release_graphs


class Tape(TorchDispatchMode):
    """Like a graph, it repeats kernels on the memory that they first had, and runs none of the step's Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in kernel.tags, "a graph cannot read a value back"
        result = kernel(*args, **(kwargs or {}))
        if kernel.namespace == "aten" and not kernel.is_view:
            self.calls.append((kernel, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    def replay(self):
        for kernel, args, kwargs, result in self.calls:
            for first, now in zip(tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if first is not None and first.data_ptr() != now.data_ptr():
                    first.copy_(now)


@pytest.fixture
def use_tapes(monkeypatch):
    """Call it to switch to replaying, with reuse. It returns the list of captures."""
    tapes = []

    class TapedReplay(hardware.Replay):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.capturable = True

        def __call__(self):
            self.calls += 1
            if self.graph or not self.capturable or self.calls <= hardware.WARM_UP_STEPS:
                return super().__call__()
            with Tape() as self.graph:
                self.step()
            tapes.append(self.graph)

    def switch():
        monkeypatch.setattr(hardware, "Replay", TapedReplay)
        monkeypatch.setenv("TROJBENCH_CUDA_GRAPHS", "reuse")
        return tapes

    yield switch
    release_graphs()


def victims(bench, attack, **settings):
    members = bench.plan(attack, **({"arch": "lenet5", "epochs": 6, "recipe.crop": 1} | settings)).members
    jobs = [member.model for member in members if member.record.poisoned]
    bench.complete(*(parent for job in jobs for parent in job.parents))
    return jobs


def weights(cohorts, bench):
    results = [result for jobs in cohorts for result in Train.run_together(jobs, bench.context)]
    return [result.tensors for result in results]


@pytest.mark.parametrize("attack", [name for name in registry.names("attacks") if name != "esb"])
def test_every_attack_trains_the_same_when_its_step_is_replayed(bench, use_tapes, attack):
    jobs = victims(bench, attack, models=2, training="pgd")
    plain, tapes = weights([jobs], bench), use_tapes()
    torch.testing.assert_close(weights([[job] for job in jobs], bench), plain, atol=0, rtol=0)
    assert len(tapes) == (2 if attack in ("wanet", "imc", "lb", "abe") else 1)


@pytest.mark.parametrize(("arch", "optimiser"), [("lenet5", "adamw"), ("resnet9", "sgd")])
def test_one_cohorts_graphs_train_the_whole_zoo(bench, use_tapes, arch, optimiser):
    jobs = victims(bench, "badnet,tb", models=3, arch=arch, epochs=3, **{"recipe.optimiser": optimiser})
    cohorts = [jobs[:2], jobs[2:4], jobs[4:]]
    plain, tapes = weights(cohorts, bench), use_tapes()
    torch.testing.assert_close(weights(cohorts, bench), plain, atol=0, rtol=0)
    assert len(tapes) == 2


def test_no_graph_is_reused_for_another_recipe_or_amount_of_poison(bench, use_tapes):
    changes = {}, {"attack.rate": 0.5}, {"attack.rate": 0.5, "recipe.lr": 0.01}
    cohorts = [victims(bench, "badnet", **change) for change in changes]
    plain, tapes = weights(cohorts, bench), use_tapes()
    torch.testing.assert_close(weights(cohorts, bench), plain, atol=0, rtol=0)
    assert len(tapes) == 3
