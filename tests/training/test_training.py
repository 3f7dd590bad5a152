import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trojbench.data.toys import tiny_network
from trojbench.engine.store import Store
from trojbench.stages import train
from trojbench.toolkit.pixels import augment
from trojbench.toolkit.seeds import generator
from trojbench.training.adversarial import pgd
from trojbench_plugins.attacks.badnet import BadNet


def buffers(model):
    return torch.cat([buffer.flatten().float() for buffer in model.buffers()])


def test_pgd_reaches_the_optimum_of_a_linear_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    images, labels = torch.full((3, 1, 4, 4), 0.5), torch.zeros(3, dtype=torch.long)
    worst = images + 0.1 * (model[1].weight[1] - model[1].weight[0]).sign().view(1, 4, 4)
    assert torch.allclose(pgd(model, images, labels, 0.1, 5, generator(0)), worst)


def test_inner_steps_leave_the_mode_and_batch_norm_alone(bench):
    member = bench.prepare(bench.plan("imc", training="pgd").members[0].model)
    before, patch = buffers(member.model), member.stamp.trigger.logits.clone()
    member.epochs_done = 1
    member.start_epoch()
    member.harden(member.batches.batch(torch.arange(8), member.rng))
    assert not member.stamp.trigger.logits.equal(patch)
    assert member.model.training and buffers(member.model).equal(before)
    assert all(parameter.grad is None for parameter in member.model.parameters())


def test_pgd_training_resists_an_attack_that_breaks_standard_training(bench):
    settings = {"dataset": "mnist5k", "arch": "lenet5", "epochs": 2, "recipe.pgd_radius": 0.15}
    measures = [bench.plan(training=mode, **settings).members[1].measure for mode in ("standard", "pgd")]
    bench.complete(*measures)
    standard, hardened = (bench.store.result(job.key) for job in measures)
    assert standard["acc"] > 0.85 and hardened["acc_pgd"] > standard["acc_pgd"] + 0.15


def test_poisoned_data_is_the_same_in_each_epoch_and_adds_no_steps(bench):
    victim, control = (bench.prepare(member.model) for member in bench.plan(goal="all-to-one").members)
    first, second = (victim.batches.batch(victim.batches.rows, generator(epoch)) for epoch in (0, 1))
    assert first.images.equal(second.images) and first.poisoned.sum() == 16 and len(first.labels) == 176
    assert len(first.labels[first.poisoned].unique()) == 1
    assert victim.steps == control.steps


def test_clean_label_poison_replaces_its_originals(bench):
    job = bench.plan("lc", **{"lc.hardening": "interpolation"}).members[0].model
    feed = bench.prepare(job).batches
    batch = feed.batch(feed.rows, generator(0))
    assert batch.labels.bincount().tolist() == [40] * 4
    assert batch.labels[batch.poisoned].tolist() == [job.backdoor.task().target] * 8


@given(st.integers(0, 3), st.booleans(), st.integers(0, 99))
def test_augmentation_is_a_shift_and_a_mirror(crop, flip, seed):
    images = torch.rand(3, 2, 5, 7, generator=generator(seed))
    for padded, result in zip(
        nn.functional.pad(images, [crop] * 4), augment(images, crop, flip, generator(seed)), strict=True
    ):
        windows = [padded[:, y : y + 5, x : x + 7] for y in range(2 * crop + 1) for x in range(2 * crop + 1)]
        assert any(result.equal(window) or (flip and result.equal(window.flip(2))) for window in windows)


@pytest.mark.parametrize(("attack", "optimiser"), [("imc", "adamw"), ("abe", "sgd")])
def test_a_long_job_resumes_exactly_from_its_last_epoch(bench, monkeypatch, attack, optimiser):
    job = bench.plan(attack, epochs=4, **{"recipe.optimiser": optimiser, "recipe.crop": 1}).members[0].model
    bench.complete(*job.inputs)
    unbroken, save, saved = job.run(bench.context).tensors, Store.save_snapshot, []

    def save_then_die(store, key, tensors):
        save(store, key, tensors)
        saved.append(int(tensors["epochs_done"]))
        if saved[-1] == 2:
            raise MemoryError

    monkeypatch.setattr(train, "SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(Store, "save_snapshot", save_then_die)
    with pytest.raises(MemoryError):
        job.run(bench.context)
    bench.complete(job)
    assert saved == [1, 2, 3]
    assert all(value.equal(unbroken[name]) for name, value in bench.store.tensors(job.key).items())
    assert bench.store.snapshot(job.key) is None


def test_models_trained_together_equal_those_trained_alone(bench):
    jobs = [member.model for member in bench.plan("wanet", models=2).members[:2]]
    bench.complete(*(poison for job in jobs for poison in job.inputs))
    for job, together in zip(jobs, train.Train.run_together(jobs, bench.context), strict=True):
        assert all(value.equal(together.tensors[name]) for name, value in job.run(bench.context).tensors.items())


class Inverting(BadNet):
    poisons = "batches"

    def poison(self, lab, images, labels):
        assert len(images) and lab.task.eligible(labels).all() != self.keeps_labels and not lab.victim.training
        return 1 - images


class CleanInverting(Inverting):
    keeps_labels = property(lambda _: True)


class CleanStamping(BadNet):
    poisons = "batches"
    keeps_labels = property(lambda _: True)


@pytest.mark.parametrize("attack", [Inverting, CleanInverting, CleanStamping])
def test_poisoned_batches_honour_kept_labels_and_the_attacks_own_poison(bench, attack):
    job = bench.plan(attack, goal="all-to-one", **{"attack.rate": 0.25}).members[0].model
    member, target = bench.prepare(job), job.backdoor.task().target
    images, labels = job.data.split("train")
    batches = [member.batches.batch(torch.arange(160), generator(epoch)) for epoch in range(30)]
    # A quarter of the target's 40 images, or of all 160.
    expected = 40 if attack is Inverting else 10
    assert sum(int(batch.poisoned.sum()) for batch in batches) / 30 == pytest.approx(expected, rel=0.15)
    shown, given, poisoned = batches[0]
    assert set(given[poisoned].tolist()) == {target} and given.equal(labels) == (attack is not Inverting)
    form = member.stamp(images / 255) if attack is CleanStamping else 1 - images / 255
    torch.testing.assert_close(shown, torch.where(poisoned.view(-1, 1, 1, 1), form, images / 255))
    bench.complete(job)


def test_clean_labels_are_kept_outside_the_target_class_too(bench):
    class Anywhere(BadNet):
        keeps_labels = property(lambda _: True)

        def choose(self, task, labels, rng):
            return task.eligible(labels).nonzero().flatten()[:5]

    feed = bench.prepare(bench.plan(Anywhere).members[0].model).batches
    assert feed.batch(feed.rows, generator(0)).labels.bincount().tolist() == [40] * 4


def test_only_models_whose_batches_were_poisoned_wrongly_get_new_keys(bench):
    plans = [bench.plan(attack, goal="all-to-one") for attack in ("wanet", "sig", Inverting, CleanStamping)]
    assert ["feed" in plan.members[0].model.backdoor.settings() for plan in plans] == [False, False, True, True]


class Noisy(nn.Module):
    """Draws from every global generator."""

    def forward(self, maps):
        if not self.training:
            return maps
        return nn.functional.dropout(maps, 0.3) * (1 + random.random() + np.random.rand() + torch.rand(()).item())


def noisy_network(num_classes, in_chans):
    first, *rest = tiny_network(num_classes, in_chans)
    return nn.Sequential(first, Noisy(), *rest)


def test_a_network_that_draws_random_numbers_does_not_depend_on_its_neighbours(bench):
    jobs = [member.model for member in bench.plan(arch=f"{__name__}:noisy_network", models=2).members[:2]]
    bench.complete(*(poison for job in jobs for poison in job.inputs))
    for job, together in zip(jobs, train.Train.run_together(jobs, bench.context), strict=True):
        torch.testing.assert_close(together.tensors, job.run(bench.context).tensors, atol=0, rtol=0)
