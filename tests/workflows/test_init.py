"""Fine-tuning from parents."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from conftest import IMPLANTS, TINY, options
from implants import small
from safetensors.torch import save_file

import trojbench
from trojbench import InputError
from trojbench.config import registry
from trojbench.data.toys import tiny_network
from trojbench.engine.job import with_ancestors


def saved(folder, classes=4, channels=1, name="parent.pth"):
    torch.manual_seed(classes)
    network = tiny_network(classes, channels).eval()
    torch.save(network.state_dict(), folder / name)
    return network, str(folder / name)


def test_models_take_the_parents_in_turn_and_share_their_folds(bench, tmp_path):
    tables = bench.run(init=2, models=3, out=tmp_path, **IMPLANTS | {"init.lr": 0.01})
    assert tables.models.parent.tolist() == ["parent-0-0", "parent-0-1", "parent-0-0"] * 2
    assert tables.models.tuned.all() and (tables.models.acc_parent > 0.9).all() and tables.attacks.asr[0] > 0.9
    assert sum(key.startswith("train/") for key in bench.store) == 2 + 6
    assert "fine-tuned from 2 parents" in (tmp_path / "tables/attacks.tex").read_text()
    groups = [member.record.group for member in bench.plan(init=2, models=3).members]
    assert groups == tables.models.parent.tolist()


@pytest.mark.parametrize("training", ["standard", "pgd"])
@pytest.mark.parametrize("attack", registry.names("attacks"))
def test_every_attack_starts_from_the_parent(bench, attack, training):
    settings = small(attack) | {"init": 1, "training": training, "init.epoch_steps": 2, "dataset.channels": 3}
    members = bench.plan(attack, **settings).members
    bench.complete(members[0].measure)
    jobs = with_ancestors(member.model for member in members).values()
    assert [job.recipe.training for job in jobs if not job.start] == [training]


def test_a_parent_may_train_otherwise_than_its_children(bench):
    settings = {"init": 1, "parent.training": "standard", "parent.epochs": 3}
    plain, hardened = (bench.plan(training=mode, **settings).members[0].model for mode in ("standard", "pgd"))
    assert hardened.start.key == plain.start.key
    assert [(job.recipe.training, job.recipe.epochs) for job in (hardened.start, hardened)] == [
        ("standard", 3),
        ("pgd", 2),
    ]
    assert "--set parent.training=standard" in bench.run(training="pgd", **settings).attacks.command[0]
    with pytest.raises(InputError, match=r"Cannot set parent\.epochs"):
        bench.plan(**{"parent.epochs": 3})


def test_a_victim_and_its_control_begin_as_the_file(bench, tmp_path):
    network, file = saved(tmp_path)
    images = torch.rand(3, 1, 16, 16)
    for member in bench.plan(init=file, mean=0.5, std=0.25).members:
        torch.testing.assert_close(bench.prepare(member.model).model.eval()(images), network((images - 0.5) / 0.25))


def test_a_head_of_the_wrong_size_is_replaced_and_grey_images_reach_a_colour_network(bench, tmp_path):
    network, file = saved(tmp_path, classes=7, channels=3)
    model = bench.prepare(bench.plan(init=file, size=20).members[0].model).model.eval()
    assert model(torch.rand(2, 1, 16, 16)).shape == (2, 4) and next(model.parameters()).equal(network[0].weight)
    assert bench.run(init=file, size=20).models.acc_parent.isna().all()


def test_a_class_map_keeps_those_outputs(bench, tmp_path):
    (network, file), images = saved(tmp_path, classes=7), torch.rand(3, 1, 16, 16)
    (tmp_path / "map.csv").write_text("0,6\n1,2\n2,0\n3,3")
    job = bench.plan(init=file, class_map=tmp_path / "map.csv", mean=0, std=1).members[0].model
    torch.testing.assert_close(bench.prepare(job).model.eval()(images), network(images)[:, [6, 2, 0, 3]])


def test_a_file_counts_by_its_content(bench, tmp_path):
    first, copy, other = (saved(tmp_path, classes, name=name)[1] for classes, name in ((4, "a"), (4, "b"), (5, "c")))
    Path(copy).write_bytes(Path(first).read_bytes())
    keys = [bench.plan(init=file).members[0].model.key for file in (first, copy, other)]
    assert keys[0] == keys[1] != keys[2]


def test_a_timm_parent_is_exported_loaded_and_reproduced(cli):
    save_file(timm.create_model("test_resnet", num_classes=9).state_dict(), "parent.safetensors")
    settings = options(TINY | {"arch": "test_resnet", "epochs": 6, "recipe.batch": 16, "init.lr": 0.01, "admit_asr": 0})
    reading = "--init", "parent.safetensors", "--size", 32, "--mean", "0.5", "--std", "0.5"
    assert cli("run", "--attack", "badnet", *reading, *settings, "--export", "zoo", "--workers", 1)[0] == 0
    victim, row = trojbench.load("results", "badnet-000"), pd.read_csv("results/attacks.csv").iloc[0]
    images, labels = victim.test_set()
    assert float(victim.model(images).argmax(1).eq(labels).float().mean()) == pytest.approx(row.acc) and row.acc > 0.8
    assert trojbench.evaluate("zoo/zoo.csv", "weights", workers=1, progress=False).models.acc[0] > 0.8
    Path("parent.safetensors").rename("moved.safetensors")
    assert ", 0 to run" in cli(*shlex.split(row.command.replace("parent.", "moved."))[1:], "--workers", 1)[1]
    assert trojbench.load("results", "badnet-000").model(images).equal(victim.model(images))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init": 0}, "number of parents"),
        ({"init": "missing.pth"}, "does not exist"),
        ({"init": 1, "mean": 0.5, "std": 0.5}, "init names none"),
        ({"init.lr": 0.1}, "Cannot set init.lr"),
        ({"init": 1, "init.rate": 0.1}, "Unknown setting 'init.rate'"),
    ],
)
def test_bad_settings_are_refused_before_any_training(bench, settings, message):
    with pytest.raises(InputError, match=message):
        bench.run(**settings)
    assert not list(bench.store)
