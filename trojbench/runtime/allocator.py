"""Keeping freed memory in the process, up to a point."""

import ctypes
import mmap
import platform
import threading
import time
from functools import cache
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
SLACK_BYTES = 2**30


@cache
def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the kernel, and faulting them in again costs a fifth of the time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_THRESHOLD, 2**29)
        threading.Thread(target=_return_holes, args=(libc,), daemon=True).start()


def _return_holes(libc: ctypes.CDLL) -> None:
    """A loop that keeps a small result from each batch can strand that batch's freed activations, without bound."""
    limit = SLACK_BYTES
    while True:
        time.sleep(1)
        if _private_bytes() > limit:
            libc.malloc_trim(0)
            limit = max(limit, 2 * _private_bytes() + SLACK_BYTES)


def _private_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE
