import errno
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import IMPLANTS, TINY, Bench, options, without_timings
from detectors import STRIPES, Broken, Crash, LearntStripes, Noise, Shrug, Stripes, Vandal
from sklearn.metrics import roc_auc_score

import trojbench
from trojbench import Defense, Evidence, InputError, ZooDefense
from trojbench.engine import store as store_module
from trojbench.engine import upkeep
from trojbench.engine.store import Store
from trojbench.training.trainer import fit

DETECTORS = Path(__file__).parents[1] / "detectors.py"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """Six models each of two attacks that implant, and their controls."""
    bench = Bench(tmp_path_factory.mktemp("zoo"))

    def run(defense, attack="sig,tb", **settings):
        return bench.run(attack, defense, **({"models": 6, "tb.opacity": 0.5} | STRIPES | IMPLANTS | settings))

    run.store = bench.store
    return run


def assert_same(first, second):
    pd.testing.assert_frame_equal(without_timings(first), without_timings(second))


def test_a_planted_backdoor_is_measured_and_found(zoo):
    tables = zoo([Stripes, LearntStripes])
    assert (tables.attacks.asr > 0.9).all() and (tables.attacks.acc > 0.9).all() and tables.attacks.asr_clean[0] < 0.3
    found = tables.detection.set_index(["attack", "defense"])
    assert found.auc["sig", "Stripes"] == found.target_named["sig", "Stripes"] == 1
    assert found.auc["sig", "LearntStripes/peak"] > 0.9 > found.auc["sig", "LearntStripes/constant"]
    scores = tables.scores[tables.scores.defense == "LearntStripes"]
    assert found.auc["all", "LearntStripes"] == pytest.approx(roc_auc_score(scores.poisoned, scores.score))
    assert list(tables.unseen.attack) == ["sig", "tb"] and list(tables.aiv.n) == [6, 6]


def test_a_second_run_adds_nothing_and_gives_the_same_tables(zoo):
    first, stored = zoo([Stripes, LearntStripes]), list(zoo.store)
    second = zoo([Stripes, LearntStripes])
    assert list(zoo.store) == stored
    assert first.models.equals(second.models) and first.detection.equals(second.detection)


def test_no_fit_sees_the_group_that_it_scores(zoo):
    zoo([LearntStripes])
    records = {key: zoo.store.record(key) for key in zoo.store}
    fits = [record for key, record in records.items() if key.startswith("fit/")]
    assert fits
    for fold in fits:
        seeds = [records[records[scan]["parents"][0]]["settings"]["seed"] for scan in fold["parents"]]
        taught = len(fold["settings"]["labels"])
        assert not set(seeds[:taught]) & set(seeds[taught:])


def test_a_learnt_detector_on_shuffled_labels_is_at_chance(zoo, tmp_path, cli):
    class Fingerprint(Defense):
        def scan(self, suspect):
            return Evidence(features={"weights": next(suspect.model.parameters()).flatten()})

    assert (
        cli(
            "run",
            "--attack",
            "badnet",
            "--export",
            "zoo",
            "--workers",
            1,
            *options(TINY, {"models": 30, "admit_asr": 0}),
        )[0]
        == 0
    )
    table = pd.read_csv("zoo/zoo.csv")[["file", "poisoned", "data"]]
    table.assign(poisoned=np.random.default_rng(0).permutation(table.poisoned)).to_csv("zoo/zoo.csv", index=False)
    tables = trojbench.evaluate("zoo/zoo.csv", Fingerprint, arch=TINY["arch"], workers=1, progress=False)
    assert 0.25 < tables.detection.auc[0] < 0.7


def test_too_few_models_for_the_folds_gives_the_reason(zoo):
    tables = zoo([LearntStripes], models=3)
    assert tables.detection.auc.isna().all() and "too few models for 5 folds" in tables.detection.note[0]


def test_a_failed_implant_is_not_a_detectors_miss(zoo):
    tables = zoo([Stripes], "badnet,tb,sig", models=2, **{"sig.amplitude": 0.001})
    assert tables.attacks.set_index("attack").failed_implants.to_dict() == {"badnet": 0, "tb": 0, "sig": 2}
    rows = tables.detection.set_index("attack")
    assert (rows.n_poisoned["all"], rows.left_out["all"], rows.n_poisoned["sig"]) == (4, 2, 0)


def test_a_score_does_not_depend_on_the_detectors_before_it(bench, tmp_path):
    alone = bench.run(defense=[Noise, Stripes]).scores
    after = Bench(tmp_path / "other").run(defense=[Vandal, Stripes, Noise]).scores
    assert after.merge(alone, on=["model", "defense"]).eval("score_x == score_y").sum() == 4


def test_failures_are_counted_rows_and_do_not_stop_the_run(zoo):
    tables = zoo([Broken, Shrug, Stripes], models=2)
    statuses = tables.scores.groupby("defense").status.unique().map(list).to_dict()
    assert statuses == {"Broken": ["failed"], "Shrug": ["inconclusive"], "Stripes": ["ok"]}
    broken = tables.scores[tables.scores.defense == "Broken"]
    assert broken.score.isna().all() and broken.reason.str.contains("ZeroDivisionError.*detectors.py").all()
    assert tables.detection.set_index(["attack", "defense"]).failed["all", "Shrug"] == 6


def test_a_crash_costs_only_its_own_job(bench):
    scores = bench.run(defense=[Crash, Stripes], workers=2).scores.groupby("defense")
    assert scores.status.unique().map(list).to_dict() == {"Crash": ["failed"], "Stripes": ["ok"]}
    assert "out of memory" in scores.reason.first()["Crash"]


def test_a_killed_run_resumes_to_the_same_tables_even_beside_another(bench, tmp_path):
    (armed := tmp_path / "armed").touch()
    settings = TINY | {"models": 2, "Stall.armed": str(armed)}
    command = [sys.executable, "-m", "trojbench", "run", "--attack", "badnet", "--defense", f"{DETECTORS}:Stall"]
    command += [*options(settings), "--store", tmp_path / "killed"]
    where = {"cwd": tmp_path, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    with subprocess.Popen([*command, "--workers", "1"], **where) as doomed:
        while armed.exists() and doomed.poll() is None:
            time.sleep(0.05)
        doomed.send_signal(signal.SIGKILL)
    survivors = {key: Store(tmp_path / "killed").record(key) for key in Store(tmp_path / "killed")}
    assert 0 < len(survivors) < 12

    rivals = [subprocess.Popen([*command, "--workers", f"{n}", "--out", f"out{n}"], **where) for n in (1, 2)]
    assert [rival.wait() for rival in rivals] == [0, 0]
    bench.run(defense=f"{DETECTORS}:Stall", out=tmp_path / "unbroken", **settings)
    assert all(Store(tmp_path / "killed").record(key) == record for key, record in survivors.items())
    for out in ("out1", "out2"):
        for name in ("models.csv", "scores.csv"):
            assert_same(pd.read_csv(tmp_path / out / name), pd.read_csv(tmp_path / "unbroken" / name))


def test_swapped_weights_are_named_and_pruning_mends_the_store(bench):
    expected = bench.run(defense=Stripes, models=2)
    first, second = sorted(bench.store.entries.glob("train/*/tensors.safetensors"))[:2]
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    with pytest.raises(InputError, match="hash check") as refusal:
        bench.run(defense=Stripes, models=2)
    assert str(first) in str(refusal.value) and str(second) in str(refusal.value)
    assert upkeep.prune(bench.store, None) >= 6
    assert_same(bench.run(defense=Stripes, models=2).models, expected.models)


def test_pruning_by_age_keeps_what_is_in_use(bench):
    bench.run("badnet,tb")
    for key in bench.store:
        os.utime(bench.store.entries / key, (0, 0))
    bench.run("badnet")
    # The other attack's model and measure, and both poisoned sets, which only a training or a filter reads.
    assert upkeep.prune(bench.store, 30) == 4
    assert upkeep.usage(bench.store)["train"][0] == 2


def test_a_full_disk_gives_one_message_and_a_sound_store(bench, monkeypatch):
    write, calls = store_module._write, []

    def fill_up(path, content):
        calls.append(write(path, content[: None if len(calls) < 2 else 10]))
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return path

    with monkeypatch.context() as patch, pytest.raises(InputError, match="is full"):
        patch.setattr(store_module, "_write", fill_up)
        bench.run()
    assert [bench.store.damage(key) for key in bench.store] == [None]
    assert not list(bench.store.unfinished.iterdir())
    assert bench.run().models.failure.isna().all()


def test_a_store_from_a_later_release_is_refused(bench):
    (bench.store.root / "trojbench-store.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="has format 2"):
        Store.open(bench.store.root)


def test_editing_an_unpackaged_detector_renews_its_scans(bench, tmp_path):
    source = "import trojbench as t\nclass Idea(t.Defense):\n    def scan(self, s): return t.Evidence(score={})\n"
    for score in (1, 2):
        (tmp_path / "idea.py").write_text(source.format(score))
        assert set(bench.run(defense=f"{tmp_path}/idea.py:Idea").scores.score) == {score}
    assert len(list(bench.store.entries.glob("train/*"))) == 2


def test_different_seeds_share_no_model(bench):
    first, second = ({member.model.key for member in bench.plan(models=5, seed=seed).members} for seed in (0, 1))
    assert len(first | second) == 20


ARCHITECTURE = """
import torch
from torch import nn
from {blocks} import activation

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(4)
        self.body = nn.Conv2d(1, 3, 3)

    def forward(self, x):
        return self.head(activation(self.body(x)).view(len(x), -1)).log_softmax(1)
"""


def test_a_users_network_as_people_write_it(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (blocks := tmp_path / "my_blocks.py").write_text("def activation(x): return x.relu()")
    (tmp_path / "net.py").write_text(ARCHITECTURE.format(blocks=blocks.stem))
    settings = {"attack": "tnn,abe,lb", "arch": f"{tmp_path}/net.py:Net"}
    assert bench.run(**settings).models.failure.isna().all()
    job = bench.plan(**settings).members[0].model
    suspect = job.suspect(bench.context, 0)
    assert suspect.model(suspect.images).logsumexp(1).abs().max() > 0.01, "logits, not log-probabilities"

    blocks.write_text("def activation(x): return x.sigmoid()")
    with pytest.raises(InputError, match="edited after it was imported"):
        bench.plan(**settings)
    importlib.reload(sys.modules[blocks.stem])
    assert bench.plan(**settings).members[0].model.key != job.key
    del sys.modules[blocks.stem]


@pytest.mark.parametrize(("number", "stop"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_during_training_is_no_success(bench, number, stop):
    member = bench.prepare(bench.plan().members[0].model)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring it.
    member.accomplice.before_epoch = lambda *_: signal.raise_signal(number)
    with pytest.raises(stop) as raised:
        fit([member])
    assert getattr(raised.value, "code", 143) == 143


@pytest.mark.parametrize(
    ("evidence", "status"),
    [
        ({"inconclusive": True}, "inconclusive"),
        ({"class_scores": [0, 1, np.inf, 0.5]}, "inconclusive"),
        ({"score": 1, "target": 99}, "failed"),
        ({"features": np.ones(3)}, "failed"),
    ],
)
def test_odd_evidence_is_never_a_score(zoo, evidence, status):
    class Odd(Defense):
        def scan(self, suspect):
            return Evidence(**evidence)

    assert set(zoo([Odd], models=1).scores.status) == {status}


class ImageCopies(ZooDefense):
    def learn(self, zoo, poisoned):
        return {"copies": torch.tensor(len({suspect.images.data_ptr() for suspect in zoo}))}

    def judge(self, learnt, suspect):
        return float(learnt["copies"])


def test_the_models_of_a_fit_share_one_copy_of_the_images(bench):
    assert set(bench.run(defense=ImageCopies, models=5, epochs=1, admit_asr=0).scores.score) == {1}


def test_a_detector_gets_a_bounded_share_of_every_class(bench, monkeypatch):
    monkeypatch.setattr("trojbench.stages.train.image_budget", lambda shape: 8)
    job = bench.plan().members[0].model
    bench.complete(job)
    assert job.suspect(bench.context, 0).labels.bincount().tolist() == [2] * 4
