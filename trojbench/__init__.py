"""A benchmark for backdoor attacks on image classifiers and the detectors that find them."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trojbench.api.attack import Accomplice, Attack, Batch, Lab, Surrogates, Task
    from trojbench.api.dataset import Dataset, Splits
    from trojbench.api.defense import Defense, Evidence, Scorer, Suspect, ZooDefense
    from trojbench.errors import InputError, UnsupportedError
    from trojbench.library import evaluate, run, sweep
    from trojbench.scanning import scan

# Threads that spin while they wait take several times the CPU on a busy machine. OpenMP reads this as PyTorch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

__all__ = [
    "Accomplice",
    "Attack",
    "Batch",
    "Dataset",
    "Defense",
    "Evidence",
    "InputError",
    "Lab",
    "Scorer",
    "Splits",
    "Surrogates",
    "Suspect",
    "Task",
    "UnsupportedError",
    "ZooDefense",
    "evaluate",
    "run",
    "scan",
    "sweep",
]

_HOMES = {
    "api.attack": ("Accomplice", "Attack", "Batch", "Lab", "Surrogates", "Task"),
    "api.dataset": ("Dataset", "Splits"),
    "api.defense": ("Defense", "Evidence", "Scorer", "Suspect", "ZooDefense"),
    "errors": ("InputError", "UnsupportedError"),
    "library": ("evaluate", "run", "sweep"),
    "scanning": ("scan",),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `trojbench --help` does not wait for torch.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"trojbench.{module}"), name)
    raise AttributeError(f"module 'trojbench' has no attribute {name!r}")
