"""Flushing denormal numbers to zero. Pretrained networks hold many, and a CPU computes with them very slowly."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """On all of PyTorch's threads, and only in this context: some of SciPy's code relies on denormals."""
    was_flushing = sys.float_info.min / 2 == 0
    _set_on_every_thread(True)
    try:
        yield
    finally:
        _set_on_every_thread(was_flushing)


def _set_on_every_thread(flush: bool) -> None:
    """The setting belongs to a thread, and PyTorch changes only the caller's."""
    torch.set_flush_denormal(flush)
    # Elsewhere PyTorch does not use GNU OpenMP, whose threads keep the setting that they started with.
    if sys.platform == "linux":
        task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: torch.set_flush_denormal(flush))
        ctypes.CDLL(torch._C.__file__).GOMP_parallel(task, None, torch.get_num_threads(), 0)
