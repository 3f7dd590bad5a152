"""How long jobs will take here, from a timed pass through each kind of model."""

import time
from collections.abc import Hashable, Sequence

import torch

from trojbench.engine.executors import Pool
from trojbench.engine.job import Context, Job
from trojbench.engine.store import Store
from trojbench.runtime import machine
from trojbench.stages.jobs import ModelJob, Stage
from trojbench.toolkit import kernels

PIXELS = {"cpu": 32 * 32 * 32, "cuda": 512 * 32 * 32}
TIMED_SECONDS = 0.3


def estimate_seconds(jobs: Sequence[Job], pool: Pool, store: Store) -> float:
    """Every scan is taken to cost what a typical one does."""
    context = Context(store, machine.default_device())
    pass_seconds: dict[Hashable, float] = {}
    total = 0.0
    for job in jobs:
        assert isinstance(job, Stage)
        if job.subject.family not in pass_seconds:
            pass_seconds[job.subject.family] = _time_pass(job.subject, context, pool.threads(job))
        total += job.passes * pass_seconds[job.subject.family] / (pool.gpus or pool.concurrency(job))
    return total


def _time_pass(job: ModelJob, context: Context, threads: int) -> float:
    (model, shape), device = job.network_to_time(context), context.device
    images = torch.rand(max(4, PIXELS[device.type] // (shape[1] * shape[2])), *shape, device=device)
    images = images.contiguous(memory_format=kernels.use_fastest_layout(model, images[:2])).requires_grad_()

    def step() -> float:
        started = time.perf_counter()
        with kernels.fast_kernels(model, device):
            loss = model(images).float().mean()
        loss.backward()
        loss.item()
        return time.perf_counter() - started

    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    step()
    timings = [step()]
    while sum(timings) < TIMED_SECONDS:
        timings.append(step())
    torch.set_num_threads(threads_before)
    return sorted(timings)[len(timings) // 2] / len(images)
