"""How long jobs will take here, from a timed pass through each kind of model."""

import time
from collections.abc import Hashable, Sequence

import torch

from trojbench import hardware
from trojbench.harness.job import Context, Job, ModelJob
from trojbench.harness.pools import Pool
from trojbench.harness.store import Store

PIXELS = {"cpu": 32 * 32 * 32, "cuda": 512 * 32 * 32}
TIMED_SECONDS = 0.3


def estimate_seconds(jobs: Sequence[Job], pool: Pool, store: Store) -> float:
    """Every scan is taken to cost what a typical one does."""
    context = Context(store, hardware.default_device())
    pass_seconds: dict[Hashable, float] = {}
    total = 0.0
    for job in jobs:
        if job.subject.family not in pass_seconds:
            pass_seconds[job.subject.family] = _time_pass(job.subject, context, pool.threads(job))
        total += job.passes * pass_seconds[job.subject.family] / (pool.gpus or pool.lanes(job))
    return total


def _time_pass(job: ModelJob, context: Context, threads: int) -> float:
    (model, shape), device = job.specimen(context), context.device
    images = torch.rand(max(4, PIXELS[device.type] // (shape[1] * shape[2])), *shape, device=device)
    images = images.contiguous(memory_format=hardware.use_fastest_layout(model, images[:2])).requires_grad_()

    def step() -> float:
        started = time.perf_counter()
        with hardware.fast_kernels(model, device):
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
