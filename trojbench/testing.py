"""Conformance checks for plugins: `trojbench check NAME`, or `assert_conforms(plugin)` in pytest."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trojbench import registry
from trojbench.api.defense import Defense, Suspect, ZooDefense
from trojbench.data.cache import prepare
from trojbench.errors import UnsupportedError
from trojbench.failures import exits_as_errors
from trojbench.findings import examine, make_suspect
from trojbench.harness.choice import choose, name_of
from trojbench.harness.job import Context, with_ancestors
from trojbench.harness.plan import plan
from trojbench.harness.store import Store
from trojbench.harness.train import Train
from trojbench.harness.worker import work
from trojbench.models.architectures import Classifier
from trojbench.seeds import seed_globals
from trojbench.spec import Experiment
from trojbench.toys import CLASSES, Bars, tiny_network

SHAPES = ((1, 16, 16), (3, 12, 20))


class ConformanceError(AssertionError):
    """A plugin breaks a rule that the harness relies on."""


def assert_conforms(plugin: Any) -> list[str]:
    """Takes a name, class or instance. Raises `ConformanceError`, or returns the checks that passed."""
    return list(check_plugin(plugin))


def check_plugin(plugin: Any, data_dir: Path | None = None) -> Iterator[str]:
    if isinstance(plugin, str):
        kind = registry.kind_of(plugin)
    else:
        kind = registry.kind_of_class(plugin if isinstance(plugin, type) else type(plugin), repr(plugin))
    if kind == "datasets":
        yield from _check_dataset(name_of(kind, plugin), data_dir)
        return
    supported = False
    for shape, training in zip(SHAPES, ("standard", "pgd"), strict=True):
        size = "x".join(map(str, shape))
        try:
            with _blaming(f"on {size} images"):
                checks = _check_attack(plugin, shape, training) if kind == "attacks" else _check_defense(plugin, shape)
                yield from (f"{size}: {check}" for check in checks)
            supported = True
        except UnsupportedError as error:
            yield f"{size}: says why not ({error})"
    _require(supported, "it supports none of the test models")


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        with exits_as_errors():
            yield
    except UnsupportedError:
        raise
    except Exception as error:
        reason = error if isinstance(error, ConformanceError) else f"{type(error).__name__}: {error}"
        raise ConformanceError(f"{place}, {reason}") from error


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ConformanceError(fault)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[name], second[name]) for name in first)
    return first is second if first is None or second is None else np.array_equal(first, second, equal_nan=True)


def _check_attack(plugin: Any, shape: tuple[int, int, int], training: Any) -> Iterator[str]:
    parameters = dict(zip(("dataset.channels", "dataset.height", "dataset.width"), shape, strict=True))
    experiment = Experiment(
        attack=(plugin,),
        goal=choose("attacks", plugin, {}, {}).method().goals[0],
        dataset=f"{Bars.__module__}:Bars",
        arch=f"{Bars.__module__}:tiny_network",
        training=training,
        models=1,
        epochs=2,
        set=parameters,
    )
    with tempfile.TemporaryDirectory() as folder:
        store = Store.open(folder)
        victim, context = plan(experiment, store).members[0], Context(store, torch.device("cpu"))
        assert isinstance(victim.model, Train) and victim.model.backdoor
        for job in with_ancestors([victim.measure]).values():
            failure = work([job], store, "cpu", 1).failure
            _require(not failure, f"its {job.stage} job fails: {failure}")
        yield f"trains and is measured under {training} training"

        stored = store.tensors(victim.model.key)
        store.remove(victim.model.key)
        work([victim.model], store, "cpu", 1)
        _require(_same(stored, store.tensors(victim.model.key)), "one seed gives two results: draw from `rng` only")
        yield "is deterministic"

        images = victim.model.blueprint.data.split("test")[0] / 255
        trained = victim.model.prepare(context)
        if victim.model.trains:
            from trojbench.training.cohort import fit

            fit([trained])
        reloaded, before = victim.model.open(context)[1], images.clone()
        assert reloaded and trained.stamp
        with torch.no_grad():
            triggered = reloaded(images)
            _require(images.equal(before), "its trigger writes to the images that it is given")
            _require(triggered.isfinite().all() and not triggered.equal(images), "its trigger is empty or not finite")
            _require(triggered.equal(reloaded(images)), "its trigger is random: draw in `trigger`, not in `forward`")
            # Thread counts may move a searched trigger by a grey level.
            drift = (triggered - trained.stamp(images)).abs().max()
            _require(drift < 1.5 / 255, "its trigger changes on reloading: keep its state in parameters or buffers")
        yield "has a fixed trigger that keeps the shape and survives reloading"


def _suspect(shape: tuple[int, int, int], seed: int) -> Suspect:
    images, labels = Bars(channels=shape[0], height=shape[1], width=shape[2]).draw(48, 0)
    seed_globals("conformance", seed)
    model = Classifier(tiny_network(CLASSES, shape[0]), [0.5], [0.25])
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(20):
        nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimiser.step()
        optimiser.zero_grad()
    return make_suspect(model, images / 255, labels, seed=0)


def _state(suspect: Suspect) -> dict[str, Any]:
    modules = list(suspect.model.modules())
    hooks = [len(hooks) for module in modules for name, hooks in vars(module).items() if name.endswith("_hooks")]
    return {
        "weights or buffers": copy.deepcopy(dict(suspect.model.state_dict())),
        "mode": [module.training for module in modules] + [p.requires_grad for p in suspect.model.parameters()],
        "hooks": hooks,
        "images": suspect.images.clone(),
    }


def _check_defense(plugin: Any, shape: tuple[int, int, int]) -> Iterator[str]:
    defense: Defense = choose("defenses", plugin, {}, {}).method()
    suspect = _suspect(shape, 0)
    before = _state(suspect)
    defense.check(suspect)
    first = _answer(defense, suspect)
    yield "returns well-formed evidence"
    for name, value in _state(suspect).items():
        _require(_same(before[name], value), f"it changes the suspect's {name}")
    yield "leaves the model and images untouched"
    _require(_same(first, _answer(defense, _suspect(shape, 0))), "two scans differ: draw from `suspect.rng` only")
    yield "is deterministic"


def _answer(defense: Defense, suspect: Suspect) -> dict[str, Any]:
    shape: Any = tuple(suspect.images.shape[1:])
    labels = np.arange(8) % 2 == 1
    if isinstance(defense, ZooDefense):
        seed_globals("fit")
        learnt = defense.learn([_suspect(shape, seed) for seed in range(1, 5)], torch.from_numpy(labels[:4]))
        return {"score": float(defense.judge(learnt, suspect)), **learnt}
    finding = examine(defense, suspect)
    _require("finite" not in (finding.inconclusive or ""), str(finding.inconclusive))
    answer: dict[str, Any] = {"score": finding.score, "classes": finding.class_scores, **finding.features}
    if finding.trigger:
        _require(finding.trigger(suspect.images).shape == suspect.images.shape, "its trigger changes the shape")
    if finding.features:
        others = [examine(defense, _suspect(shape, seed)).features for seed in range(1, 8)]
        rows = [torch.cat(list(features.values())) for features in (finding.features, *others)]
        _require(len({len(row) for row in rows}) == 1, "its features differ in length between models")
        seed_globals("fit")
        answer["learnt"] = defense.fit(np.stack(rows), labels)(np.stack(rows))
        _require(np.shape(answer["learnt"]) == (8,), "its scorer must give one score a row")
    return answer


def _check_dataset(name: str, data_dir: Path | None) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second, _blaming("on loading"):
        data = prepare(name, data_dir, Path(first))
        yield f"loads {data.sizes['train']} training images of {data.classes} classes"
        _require(prepare(name, data_dir, Path(second)).digest == data.digest, "two loads give different images")
        yield "is deterministic"
