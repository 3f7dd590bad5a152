"""Repairs, filters and robust training, through a run."""

import pandas as pd
import pytest
import torch
from conftest import IMPLANTS, TINY, Bench, options
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trojbench
from trojbench import DataFilter, InputError, InputFilter, Repair, RobustTraining
from trojbench.results import records
from trojbench.results.mitigation import der
from trojbench.testing import ConformanceError, assert_conforms

PATCH = IMPLANTS | {"badnet.position": "top-left", "badnet.margin": 0}


def corner(images):
    return images[:, 0, :3, :3].mean((1, 2))


class Nothing(Repair):
    def repair(self, suspect):
        return suspect.model


class Blinker(nn.Module):
    def forward(self, images):
        return images * (torch.arange(images.shape[2]) >= 3)[:, None]


class Blinkers(Repair):
    def repair(self, suspect):
        return nn.Sequential(Blinker(), suspect.model)


class Guess(InputFilter):
    def score(self, suspect, images):
        return torch.rand(len(images), generator=suspect.rng)


class Position(InputFilter):
    def score(self, suspect, images):
        return torch.arange(len(images))


class BrightCorner(InputFilter):
    def score(self, suspect, images):
        return corner(images)


class PositionInSet(DataFilter):
    def score(self, suspect, training_set):
        return torch.arange(len(training_set))


class BrightInSet(DataFilter):
    def score(self, suspect, training_set):
        return corner(training_set.take(slice(None))[0])


class Twins(DataFilter):
    """Looks for an image that nearly equals another."""

    def score(self, suspect, training_set):
        training_set.images[:, :, :3, :3] = 0
        pixels = training_set.take(slice(None))[0].flatten(1)
        return -torch.cdist(pixels, pixels).sort().values[:, 1]


class Plain(RobustTraining):
    def train(self, trainer):
        trainer.fit()
        return trainer.model


class WithoutBright(RobustTraining):
    def train(self, trainer):
        trainer.fit(corner(trainer.training_set.take(slice(None))[0]) < 0.9)
        return trainer.model


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("defenses"))


def rows(table, attack="badnet"):
    return table[table.attack == attack].set_index("defense")


def test_der_on_a_worked_example():
    assert der(acc_before=0.92, asr_before=0.97, acc=0.87, asr=0.02) == pytest.approx(0.95)


@given(*[st.floats(0, 1)] * 4)
def test_der_gives_no_credit_for_a_gain_in_accuracy(acc_before, asr_before, acc, asr):
    assert 0 <= der(acc_before, asr_before, acc, asr) <= der(acc_before, asr_before, acc_before, asr) <= 1


def test_doing_nothing_scores_a_half_and_removing_the_patch_nearly_one(shared):
    table = shared.run(defense=[Nothing, Blinkers], **PATCH).mitigation
    found, clean = rows(table), rows(table, "clean")
    assert (
        found.der["Nothing"] == clean.der["Nothing"] == 0.5 and found.asr["Nothing"] > 0.9 > 0.1 > found.ra["Nothing"]
    )
    assert min(found.der["Blinkers"], found.ra["Blinkers"], clean.acc["Blinkers"]) > 0.9
    assert clean.asr.isna().all() and set(table.kind) == {"repair"}
    assert all(shared.store.tensors(key) for key in shared.store if key.startswith("repair/"))


def test_only_the_image_tells_a_filter_anything(shared):
    found = rows(shared.run(defense=[Guess, Position, BrightCorner], models=6, **PATCH).filters)
    assert found.auc[["Guess", "Position"]].tolist() == pytest.approx([0.5, 0.5], abs=0.12)
    assert found.auc["BrightCorner"] == found.tpr["BrightCorner"] == 1 and found.fpr["BrightCorner"] < 0.15


def test_a_model_trained_without_the_flagged_images_has_no_backdoor(shared):
    tables = shared.run(defense=[PositionInSet, Twins, BrightInSet], models=2, **PATCH)
    found, after = rows(tables.filters), rows(tables.mitigation)
    assert found.auc["PositionInSet"] == pytest.approx(0.5, abs=0.1) and after.asr["PositionInSet"] > 0.9
    assert found.auc["Twins"] == pytest.approx(0.5, abs=0.12)
    assert found.auc["BrightInSet"] == found.tpr["BrightInSet"] == 1 and found.fpr["BrightInSet"] < 0.2
    assert after.asr["BrightInSet"] < 0.05 and after.acc["BrightInSet"] > 0.9


def test_robust_training_gets_the_poisoned_set(shared):
    after = rows(shared.run(defense=[Plain, WithoutBright], **PATCH).mitigation)
    assert after.asr["Plain"] > 0.9 and after.asr["WithoutBright"] < 0.4 and (after.acc > 0.9).all()


def test_cover_images_count_as_neither_clean_nor_poisoned(bench):
    found = rows(bench.run(defense=BrightInSet, **PATCH | {"goal": "one-to-one", "attack.cover": 0.5}).filters)
    assert found.auc["BrightInSet"] == 1 and found.fpr["BrightInSet"] < 0.2


def test_an_attack_that_controls_training_leaves_nothing_to_filter(bench):
    tables = bench.run("wanet", [BrightInSet, Plain])
    skipped = pd.concat([rows(tables.filters, "wanet"), rows(tables.mitigation, "wanet")])
    assert skipped.n.tolist() == skipped.failed.tolist() == [0, 0, 0]
    assert skipped.note.str.contains("no poisoned training set").all()


class NoModel(Repair):
    def repair(self, suspect):
        pass


class OneScore(InputFilter):
    def score(self, suspect, images):
        return torch.zeros(1)


class DropsAll(BrightInSet):
    def flag(self, scores, labels):
        return scores > -1


def test_a_failure_is_a_counted_row(shared):
    tables = shared.run(defense=[NoModel, OneScore, DropsAll, Nothing], **PATCH)
    failed = pd.concat([rows(tables.mitigation), rows(tables.filters)]).query("failed == 1")
    assert list(failed.index) == ["NoModel", "DropsAll", "OneScore"] and failed.der.isna().all()
    assert "NoneType" in failed.note["NoModel"] and "fewer than two" in failed.note["DropsAll"]


def test_records_of_two_runs_merge(shared, tmp_path):
    for defense in (Nothing, Guess):
        shared.run(defense=defense, out=tmp_path / defense.__name__, **PATCH)
    (zoo,) = records.merge(zoo for file in sorted(tmp_path.glob("*/records.jsonl")) for zoo in records.load(file))
    assert (list(zoo.models[0].mitigations), list(zoo.models[0].filters)) == (["Nothing"], ["Guess"])


def test_kinds_mix_on_the_command_line_but_only_detectors_scan(cli):
    defenses = f"{__name__}:Nothing,{__name__}:Guess,ni"
    code, shown, _ = cli(
        "run", "--attack", "badnet", "--defense", defenses, "--export", "zoo", "--workers", 1, *options(TINY, PATCH)
    )
    assert code == 0 and "Repairs and retraining" in shown and "Filters of images" in shown
    contract = {"mitigation": "acc_before asr_before acc asr ra der seconds", "filters": "auc tpr fpr seconds"}
    for name, columns in contract.items():
        assert " ".join(pd.read_csv(f"results/{name}.csv")).startswith(f"attack defense kind n {columns}")
    with pytest.raises(InputError, match="strip is not a model detector"):
        trojbench.evaluate("zoo/zoo.csv", "strip", arch=TINY["arch"])
    code, _, error = cli("scan", "zoo/models/badnet-000.safetensors", "--data", "zoo/images", "--defense", "abl")
    assert code == 2 and "abl is not a model detector" in error


class Unseeded(InputFilter):
    def score(self, suspect, images):
        return torch.rand(len(images), generator=torch.Generator().manual_seed(torch.Generator().seed()))


class Pruner(InputFilter):
    def score(self, suspect, images):
        next(suspect.model.parameters()).zero_()
        return corner(images)


@pytest.mark.parametrize(
    ("plugin", "fault"),
    [(NoModel, "NoneType"), (OneScore, "a number for each"), (Unseeded, "two runs differ"), (Pruner, "weights")],
)
def test_the_check_catches_each_fault(plugin, fault):
    with pytest.raises(ConformanceError, match=fault):
        assert_conforms(plugin)
