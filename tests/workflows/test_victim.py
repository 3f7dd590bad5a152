"""Getting at what a run made: `trojbench.load`, exports and training curves."""

import json

import pandas as pd
import pytest
import torch
from conftest import IMPLANTS, TINY
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import trojbench
from trojbench import InputError
from trojbench_plugins.attacks.badnet import BadNet

LENET = IMPLANTS | {"arch": "lenet5", "recipe.lr": 0.005}


def share_right(model, images, labels):
    return float(model(images).argmax(1).eq(labels).float().mean())


@pytest.mark.parametrize("attack", ["badnet", "esb", "tnn"])
def test_a_loaded_model_gives_the_figures_of_its_row(bench, tmp_path, attack):
    row = bench.run(attack, out=tmp_path, **LENET | {"goal": "one-to-one"}).models.iloc[0]
    victim = trojbench.load(tmp_path, row.model, bench.store.root)
    images, labels = victim.triggered_test_set()
    assert set(labels.tolist()) == {row.target} == {victim.target}
    assert share_right(victim.model, images, labels) == pytest.approx(row.asr)
    assert share_right(victim.model, *victim.test_set()) == pytest.approx(row.acc)
    assert victim.training_set()[2].sum() == (0 if attack == "esb" else row.poisoned_images)


def test_the_export_holds_the_trigger_and_the_set_that_load_gives(bench, tmp_path):
    bench.run(out=tmp_path, export=tmp_path / "zoo", export_training_sets=True, **LENET)
    victim = trojbench.load(tmp_path, "badnet-000", bench.store.root)
    images, labels, poisoned = victim.training_set()
    assert len(labels) == 160 + 48 and (labels[poisoned] == victim.target).all()
    assert victim.trigger(images[poisoned]).equal(images[poisoned])

    folder, truth = (
        tmp_path / "zoo/training-sets/badnet-000",
        pd.read_csv(tmp_path / "zoo/training-sets/badnet-000.csv"),
    )
    assert sorted(ImageFolder(folder).targets) == sorted(labels.tolist())
    written = torch.stack([to_tensor(Image.open(folder / file)) for file in truth.file[truth.poisoned == 1]])
    assert written.unique(dim=0).equal(images[poisoned].unique(dim=0))

    trigger = load_file(tmp_path / "zoo/triggers/badnet-000.safetensors")
    assert images[:5].lerp(trigger["pattern"], trigger["mask"]).equal(victim.trigger(images[:5]))
    assert Image.open(tmp_path / "zoo/triggers/badnet-000.png").size == (50, 16)


def test_what_a_model_lacks_is_explained(bench, tmp_path):
    bench.run("wanet", out=tmp_path, **LENET)
    control, victim = (trojbench.load(tmp_path, name, bench.store.root) for name in ("clean-000", "wanet-000"))
    assert control.trigger is None and not control.training_set()[2].any()
    for call, message in (
        (control.triggered_test_set, "no trigger"),
        (victim.training_set, "each batch afresh"),
        (lambda: trojbench.load(tmp_path, "wanet-0", bench.store.root), "Did you mean wanet-000"),
        (lambda: trojbench.load(tmp_path, "wanet-000", tmp_path / "tables"), "does not hold"),
        (lambda: trojbench.load(tmp_path / "tables", "wanet-000"), "no records"),
    ):
        with pytest.raises(InputError, match=message):
            call()


class Mine(BadNet):
    pass


def test_code_runs_only_if_the_caller_names_it(bench, tmp_path):
    bench.run(Mine, out=tmp_path)
    for code, missing in ((Mine, "tiny_network"), (TINY["arch"], "Mine")):
        with pytest.raises(InputError, match=f"used the code {missing}"):
            trojbench.load(tmp_path, "Mine-000", bench.store.root, code=code)
    assert trojbench.load(tmp_path, "Mine-000", bench.store.root, code=[Mine, TINY["arch"]]).trigger

    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for file in bench.store.entries.glob("train/*/record.json"):
        record = json.loads(file.read_text())
        record["settings"] |= {"arch": f"{tmp_path}/evil.py:net", "code": None}
        file.write_text(json.dumps(record))
    with pytest.raises(InputError, match="never chooses code"):
        trojbench.load(tmp_path, "clean-000", bench.store.root)
    assert not (tmp_path / "ran").exists()


def test_stored_models_still_give_their_curves_to_either_logger(bench, tmp_path):
    bench.run(**LENET)
    for logger in ("csv", "tensorboard"):
        bench.run(out=tmp_path / logger, logger=logger, **LENET)
    curves = pd.read_csv(tmp_path / "csv/logs/clean-000/metrics.csv")
    # An untrained model of four classes has a loss of ln 4.
    assert curves.step.tolist() == list(range(1, 9)) and curves.train_loss[0] == pytest.approx(1.386, abs=0.05)
    assert curves.train_loss[7] < 0.3 and curves.val_acc[7] > 0.9
    events = EventAccumulator(str(tmp_path / "tensorboard/logs/clean-000")).Reload()
    assert [event.value for event in events.Scalars("train_loss")] == pytest.approx(curves.train_loss.tolist())
