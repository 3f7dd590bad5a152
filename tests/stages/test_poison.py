"""The stored poisoned set, and cover images."""

import pytest
import torch
from conftest import IMPLANTS

from trojbench import InputError
from trojbench.engine import upkeep
from trojbench.toolkit.seeds import generator

ONE_TO_ONE = IMPLANTS | {"goal": "one-to-one", "attack.rate": 0.8, "epochs": 25, "models": 2}


@pytest.mark.parametrize("attack", ["tb", "imc"], ids=["in the data", "in batches"])
def test_cover_images_wear_the_trigger_and_keep_their_labels(bench, attack):
    job = bench.plan(attack, **{"attack.cover": 0.25}).members[0].model
    learner, task, (clean, _) = bench.prepare(job), job.backdoor.task(), job.data.split("train")
    epochs = [learner.batches.batch(learner.batches.rows, generator(epoch)) for epoch in range(20)]
    images, labels, poisoned = map(torch.cat, zip(*epochs, strict=True))
    cover = (torch.cdist(images.flatten(1), clean.flatten(1) / 255).amin(1) > 0.05) & ~poisoned
    # A quarter of the 80 images of the two other classes.
    assert int(cover.sum()) / 20 == pytest.approx(20, rel=0.15)
    assert set(labels[cover].tolist()) == set(range(4)) - {task.source, task.target}
    assert (labels[:, None] == labels[cover].unique()).sum(0).tolist() == [40 * 20] * 2


def test_cover_confines_a_trigger_to_its_source(bench):
    bare, covered = (bench.run(**ONE_TO_ONE, **{"attack.cover": share}).attacks.iloc[0] for share in (0, 0.5))
    assert min(bare.asr, covered.asr) > 0.9 and covered.asr_other < 0.1 < 0.3 < bare.asr_other
    assert "cover=0.5" in covered.settings


@pytest.mark.parametrize(
    ("attack", "settings", "message"),
    [
        ("badnet", {"goal": "all-to-one"}, "needs the goal one-to-one"),
        ("esb", {}, "trains on no images"),
        ("badnet", {"attack.cover": 0.001}, "is none"),
    ],
)
def test_cover_that_could_do_nothing_is_refused(bench, attack, settings, message):
    with pytest.raises(InputError, match=message):
        bench.plan(attack, **{"attack.cover": 0.5} | settings)


def test_a_damaged_set_is_named_and_made_again_without_training(bench):
    expected = bench.run(defense="spectral").filters.auc
    (file,) = bench.store.entries.glob("poison/*/pixels.bin")
    content, trained = file.read_bytes(), [bench.store.record(key) for key in bench.store if key.startswith("train/")]
    file.write_bytes(bytes(len(content)))
    with pytest.raises(InputError, match=r"pixels\.bin"):
        bench.run(defense="spectral")
    upkeep.prune(bench.store, None)
    assert bench.run(defense="spectral").filters.auc.equals(expected) and file.read_bytes() == content
    assert [bench.store.record(key) for key in bench.store if key.startswith("train/")] == trained
