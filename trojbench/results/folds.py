"""Cross-validation folds."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

FOLDS = 5


def assign_folds(groups: Sequence[str], poisoned: Sequence[bool], folds: int = FOLDS) -> np.ndarray:
    """Each model's fold. Groups stay whole, and are dealt in turn so that every fold has both kinds of model."""
    kinds: dict[str, set[bool]] = defaultdict(set)
    for group, label in zip(groups, poisoned, strict=True):
        kinds[group].add(bool(label))
    # Clean groups, then mixed ones, then poisoned ones: those with either kind are then consecutive.
    dealt = sorted(kinds, key=lambda group: (np.mean(list(kinds[group])), hashlib.sha256(group.encode()).digest()))
    fold_of = {group: turn % folds for turn, group in enumerate(dealt)}
    return np.array([fold_of[group] for group in groups], dtype=int)


def shortfall(groups: Sequence[str], poisoned: Sequence[bool]) -> str | None:
    """Why these models cannot be cross-validated."""
    clean, attacked = (
        {g for g, label in zip(groups, poisoned, strict=True) if label == kind} for kind in (False, True)
    )
    if min(len(clean), len(attacked)) >= FOLDS:
        return None
    return (
        f"too few models for {FOLDS} folds: it needs {FOLDS} unrelated clean and {FOLDS} poisoned ones, "
        f"and has {len(clean)} and {len(attacked)}"
    )
