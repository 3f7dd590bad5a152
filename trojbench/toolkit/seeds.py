"""Hashes, and the random streams that are seeded by a hash of their purpose."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def file_hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def derive_seed(*purpose: Any) -> int:
    return int(digest(purpose)[:15], 16)


def generator(*purpose: Any) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*purpose))


def seed_globals(*purpose: Any) -> None:
    """For code that draws from the global generators, such as weight initialisers and dropout."""
    seed = derive_seed(*purpose)
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class OwnGlobals:
    """A private state of the global generators, for one of several models that take turns in one process."""

    def __init__(self, device: torch.device) -> None:
        self.on_host = _host_state()
        self.on_gpu = torch.Generator(device) if device.type == "cuda" else None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A CUDA graph that is captured in here draws from this state at every replay, in here or not."""
        torch_state, numpy_state, python_state = self.on_host
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        if self.on_gpu is not None:
            default = torch.cuda.default_generators[self.on_gpu.device.index]
            shared = default.graphsafe_get_state()
            default.graphsafe_set_state(self.on_gpu)
        try:
            yield
        finally:
            self.on_host = _host_state()
            if self.on_gpu is not None:
                default.graphsafe_set_state(shared)


def _host_state() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()
