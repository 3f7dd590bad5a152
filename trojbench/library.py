"""`run`, `sweep` and `evaluate` for notebooks and scripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from trojbench.errors import validated
from trojbench.failures import exits_as_errors
from trojbench.harness.foreign import plan_foreign
from trojbench.harness.plan import plan
from trojbench.harness.runner import Runner, check_out
from trojbench.harness.scheduler import Watcher
from trojbench.harness.store import Store
from trojbench.harness.zoo import Zoo
from trojbench.models.normalisation import Channels
from trojbench.report.progress import ProgressDisplay
from trojbench.spec import Experiment, Inspection
from trojbench.suites import load_suite, merge

Folder = str | Path | None


@dataclass(frozen=True)
class Tables:
    """The tables that `out` receives as CSV files."""

    models: pd.DataFrame
    attacks: pd.DataFrame
    scores: pd.DataFrame
    detection: pd.DataFrame
    aiv: pd.DataFrame
    comparisons: pd.DataFrame
    unseen: pd.DataFrame
    pruning: pd.DataFrame

    def __getitem__(self, name: str) -> pd.DataFrame:
        return vars(self)[name]


@exits_as_errors()
def run(
    attack: Any,
    defense: Any = (),
    *,
    store: Folder = None,
    out: Folder = None,
    executor: str = "local",
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Tables:
    """Train and inspect one zoo. Methods are names, classes or instances; `settings` are those of a config file."""
    experiment = validated(Experiment, merge({"attack": attack, "defense": defense, **settings}))
    opened = Store.open(store)
    zoo = plan(experiment, opened, executor=executor)
    return _tabulate(zoo.name, [zoo], opened, out, executor, workers, progress)


@exits_as_errors()
def sweep(
    suite: str | Path,
    *,
    store: Folder = None,
    out: Folder = None,
    executor: str = "local",
    workers: int | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Tables:
    """Run a named suite or a suite file."""
    loaded, opened = load_suite(str(suite), overrides), Store.open(store)
    zoos = [plan(experiment, opened, executor=executor) for experiment in loaded.experiments]
    return _tabulate(loaded.title, zoos, opened, out, executor, workers, progress)


@exits_as_errors()
def evaluate(
    zoo: str | Path,
    defense: Any,
    *,
    arch: str | Sequence[str] = (),
    data: Folder = None,
    mean: Channels = None,
    std: Channels = None,
    store: Folder = None,
    out: Folder = None,
    executor: str = "local",
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Tables:
    """Inspect a zoo that was trained elsewhere."""
    inspection, opened = validated(Inspection, merge({"defense": defense, **settings})), Store.open(store)
    archs = [arch] if isinstance(arch, str) else list(arch)
    planned = plan_foreign(Path(zoo), archs, Path(data) if data else None, mean, std, inspection, opened)
    return _tabulate(planned.name, [planned], opened, out, executor, workers, progress)


def _tabulate(
    title: str, zoos: list[Zoo], store: Store, out: Folder, executor: str, workers: int | None, progress: bool
) -> Tables:
    if out:
        check_out(Path(out))
    runner = Runner(zoos, store, executor, workers, ProgressDisplay() if progress else Watcher())
    return Tables(**runner.run(title, Path(out) if out else None).report.tables)
