"""What a worker does with the jobs that it is sent."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits

from trojbench.engine.job import Context, Job
from trojbench.engine.store import Store
from trojbench.runtime import machine
from trojbench.runtime.failures import exits_as_errors, reason
from trojbench.runtime.writing import DISK_FULL


@dataclass(frozen=True)
class Outcome:
    seconds: float = 0
    failure: str | None = None
    disk_full: bool = False
    crowded: bool = False
    """The failure may be the fault of the jobs that ran beside it."""


def work(jobs: Sequence[Job], store: Store, device_name: str | None, threads: int) -> Outcome:
    """Run and store jobs of one kind. With no device named, take the GPU that the worker can see."""
    device = torch.device(device_name) if device_name else machine.default_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    started, threads_before = time.perf_counter(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with exits_as_errors(), threadpool_limits(1, user_api="blas"):
            results = type(jobs[0]).run_together(jobs, Context(store, device))
        for job, result in zip(jobs, results, strict=True):
            record = {
                "settings": job.settings(),
                "parents": [parent.key for parent in job.parents],
                "result": result.values,
                "hardware": machine.hardware(device),
                "versions": machine.versions(),
            }
            store.save(job.key, record, result.tensors, result.pixels)
    except Exception as error:
        return _explain(error)
    finally:
        torch.set_num_threads(threads_before)
        if device.type == "cuda" and not jobs[0].small:
            torch.cuda.empty_cache()  # Other workers share this GPU.
    return Outcome(time.perf_counter() - started)


def _explain(error: Exception) -> Outcome:
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return Outcome(failure=error.strerror, disk_full=True)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return Outcome(failure="out of memory: try fewer --workers or a smaller recipe.batch", crowded=True)
    return Outcome(failure=reason(error))
