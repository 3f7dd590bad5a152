"""How many threads run, how they wait, and what they do with denormal numbers."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from trojbench.engine.executors import Pool
from trojbench.runtime.denormals import denormals_flushed
from trojbench.training.trainer import fit

linux_x86 = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def share_flushed():
    """Of a product that is large enough to be split among the threads."""
    return float(((torch.full((2**18,), 1e-30) * 1e-10).view(torch.int32) == 0).float().mean())


@pytest.mark.parametrize(("limit", "taken"), [(1, 1), (2, 2), (8, 4)])
def test_a_job_keeps_to_the_users_thread_limit(bench, monkeypatch, threads, limit, taken):
    monkeypatch.setattr("trojbench.toolkit.kernels.SMALL_MODEL_WEIGHTS", 0)
    monkeypatch.setattr("trojbench.engine.executors.cpu_count", lambda: 16)
    job = bench.plan().members[0].model
    threads(limit)
    assert Pool().threads(job) == taken


@linux_x86
def test_waiting_threads_do_not_spin():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment["OMP_DISPLAY_ENV"] = "VERBOSE"
    shown = subprocess.run([sys.executable, "-c", "import trojbench, torch"], env=environment, capture_output=True)
    assert b"GOMP_SPINCOUNT = '0'" in shown.stderr


@linux_x86
def test_denormals_are_flushed_on_threads_that_already_run_and_only_for_a_while(threads):
    threads(3)
    assert share_flushed() == 0
    with denormals_flushed():
        with denormals_flushed():
            assert share_flushed() == 1
        assert share_flushed() == 1
    assert share_flushed() == 0


@linux_x86
def test_training_flushes_denormals(bench):
    member, seen = bench.prepare(bench.plan(epochs=1).members[0].model), []
    member.accomplice.before_epoch = lambda *_: seen.append(share_flushed())
    fit([member])
    assert (seen, share_flushed()) == ([1], 0)
