"""A benchmark for backdoor attacks on image classifiers and the defenses against them."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trojbench.api.attack import Accomplice, AdjustableTrigger, Attack, Batch, Lab, Surrogates, Task
    from trojbench.api.dataset import Dataset, Splits
    from trojbench.api.defense import Defense, Evidence, Scorer, Suspect, ZooDefense
    from trojbench.api.errors import InputError, UnsupportedError
    from trojbench.api.mitigation import DataFilter, InputFilter, Repair, RobustTraining, Trainer, TrainingSet
    from trojbench.workflows.audit import audit
    from trojbench.workflows.guard import guard
    from trojbench.workflows.library import evaluate, run, sweep
    from trojbench.workflows.repair import repair
    from trojbench.workflows.scan import scan
    from trojbench.workflows.victim import load

    __version__: str

# Threads that spin while they wait take several times the CPU on a busy machine. OpenMP reads this as PyTorch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

_HOMES = {
    "api.attack": ("Accomplice", "AdjustableTrigger", "Attack", "Batch", "Lab", "Surrogates", "Task"),
    "api.dataset": ("Dataset", "Splits"),
    "api.defense": ("Defense", "Evidence", "Scorer", "Suspect", "ZooDefense"),
    "api.errors": ("InputError", "UnsupportedError"),
    "api.mitigation": ("DataFilter", "InputFilter", "Repair", "RobustTraining", "Trainer", "TrainingSet"),
    "workflows.audit": ("audit",),
    "workflows.guard": ("guard",),
    "workflows.library": ("evaluate", "run", "sweep"),
    "workflows.repair": ("repair",),
    "workflows.scan": ("scan",),
    "workflows.victim": ("load",),
}
__all__ = [
    "Accomplice",
    "AdjustableTrigger",
    "Attack",
    "Batch",
    "DataFilter",
    "Dataset",
    "Defense",
    "Evidence",
    "InputError",
    "InputFilter",
    "Lab",
    "Repair",
    "RobustTraining",
    "Scorer",
    "Splits",
    "Surrogates",
    "Suspect",
    "Task",
    "Trainer",
    "TrainingSet",
    "UnsupportedError",
    "ZooDefense",
    "audit",
    "evaluate",
    "guard",
    "load",
    "repair",
    "run",
    "scan",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("trojbench")
    # Imported on first use, so that `trojbench --help` does not wait for torch.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"trojbench.{module}"), name)
    raise AttributeError(f"module 'trojbench' has no attribute {name!r}")
