"""Every attack and detector, on inputs from small to large."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from benchmarks.workbench import Timing, context, isolated, synthetic_zoo
from trojbench import Defense, ZooDefense
from trojbench.config import registry
from trojbench.engine.executors import Pool
from trojbench.engine.job import Job, with_ancestors
from trojbench.engine.store import Store
from trojbench.engine.worker import work
from trojbench.stages.findings import examine
from trojbench.workflows.zoo import Zoo


class Size(NamedTuple):
    arch: str
    epochs: int
    data: dict[str, int]


SIZES = {
    "small": Size("lenet5", 3, {"classes": 10, "channels": 1, "side": 28, "train": 4000}),
    "tenfold": Size("lenet5", 3, {"classes": 10, "channels": 1, "side": 28, "train": 40_000, "test_per_class": 500}),
    "medium": Size("resnet9", 1, {"classes": 43, "side": 32, "train": 4300, "test_per_class": 25}),
    "large": Size("resnet18", 1, {"classes": 1000, "side": 224, "train": 1000, "test_per_class": 10}),
}


def every_method(store: Store, size: str, scan_budget: float) -> Iterator[Timing]:
    for attack in registry.names("attacks"):
        yield isolated(_attack, store, size, attack)
    for defense in registry.names("defenses"):
        if issubclass(registry.load("defenses", defense), Defense):
            yield isolated(_defense, store, size, defense, scan_budget)


def _zoo(store: Store, size: str, attack: str) -> Zoo:
    arch, epochs, data = SIZES[size]
    # Clean labels draw on one class, which in the large set has one image.
    parameters = {"dataset": data} | ({"lc": {"rate": 1}} if attack == "lc" else {})
    return synthetic_zoo(store, parameters, attack=attack, arch=arch, epochs=epochs, models=1, goal="all-to-one")


def _run(jobs: list[Job], store: Store) -> float:
    outcomes = [work([job], store, None, Pool().threads(job)) for job in jobs]
    if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
        raise RuntimeError(failure)
    return sum(outcome.seconds for outcome in outcomes)


def _attack(store: Store, size: str, attack: str) -> Timing:
    """Search and training of one victim; its surrogates are made first and not timed."""
    victim = _zoo(store, size, attack).members[0].model
    _run([job for job in with_ancestors(victim.parents).values() if job.key not in store], store)
    return Timing(f"{size}: attack {attack}", _run([*victim.inputs, victim], store))


def _defense(store: Store, size: str, name: str, budget: float) -> Timing:
    victim = _zoo(store, size, "badnet").members[0].model
    _run([*victim.inputs, victim] if victim.key not in store else [], store)
    torch.set_num_threads(Pool().threads(victim))
    defense: Defense = registry.create("defenses", name)
    suspect = replace(victim.suspect(context(store), 0), deadline=time.monotonic() + budget)
    if isinstance(defense, ZooDefense):
        started = time.perf_counter()
        defense.learn([suspect] * 2, torch.tensor([False, True]))
        return Timing(f"{size}: defense {name}", (time.perf_counter() - started) / 2, note="for each model of a fit")
    batches: list[int] = []
    suspect.model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    finding = examine(defense, suspect)
    note = f"stopped at the budget, after {sum(batches):,} passes" if finding.unfinished else ""
    return Timing(f"{size}: defense {name}", finding.seconds, note=note)
