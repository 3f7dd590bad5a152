"""What the benchmarks share."""

import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from benchmarks import synthetic
from trojbench.config.experiment import Experiment
from trojbench.engine.job import Context
from trojbench.engine.store import Store
from trojbench.runtime.machine import default_device
from trojbench.workflows.plan import plan
from trojbench.workflows.zoo import Zoo


class Timing(NamedTuple):
    work: str
    seconds: float
    peak_mb: float | None = None
    peer_seconds: float | None = None
    note: str = ""


def context(store: Store) -> Context:
    return Context(store, default_device())


def synthetic_zoo(store: Store, parameters: dict[str, Any], **settings: Any) -> Zoo:
    return plan(Experiment(dataset=synthetic.NAME, set=parameters, **settings), store)


def isolated(work: Callable[..., Timing], *arguments: Any) -> Timing:
    """Run in a new process that has only done its imports, and add its peak memory."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["benchmarks.workbench", "trojbench.training.trainer"])
    with ProcessPoolExecutor(1, processes) as pool:
        return pool.submit(_with_peak, work, *arguments).result()


def _with_peak(work: Callable[..., Timing], *arguments: Any) -> Timing:
    return work(*arguments)._replace(peak_mb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
