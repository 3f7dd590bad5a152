"""How long jobs will take here, from a timed pass through each kind of model."""

import time
from collections.abc import Hashable, Sequence

import torch

from trojbench import hardware
from trojbench.harness.job import Job
from trojbench.harness.pools import Pool
from trojbench.harness.train import Train

PIXELS = {"cpu": 32 * 32 * 32, "cuda": 512 * 32 * 32}
TIMED_SECONDS = 0.3


def estimate_seconds(jobs: Sequence[Job], pool: Pool) -> float:
    """Training is within a factor of two or so. Every scan is taken to cost what a typical one does."""
    pass_seconds: dict[Hashable, float] = {}
    total = 0.0
    for job in jobs:
        if isinstance(model := job.subject, Train):
            if model.family not in pass_seconds:
                pass_seconds[model.family] = _time_pass(model, pool.threads(job))
            total += job.passes * pass_seconds[model.family] / (pool.gpus or pool.lanes(job))
    return total


def _time_pass(job: Train, threads: int) -> float:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape = job.blueprint.data.shape
    images = torch.rand(max(4, PIXELS[device.type] // (shape[1] * shape[2])), *shape, device=device)
    model = job.blueprint.build().to(device)
    images = images.contiguous(memory_format=hardware.use_fastest_layout(model, images[:2]))

    def step() -> float:
        started = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=hardware.prefers_bf16(model, device)):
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
