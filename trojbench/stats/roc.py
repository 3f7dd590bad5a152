"""How well scores separate poisoned models from clean ones. A scan with no answer has the score -inf."""

import math

import numpy as np
from scipy.optimize import brentq

Z_95 = 1.959964
FALSE_POSITIVE_RATE = 0.05
RESAMPLES = 2000


def weighted_auc(scores: np.ndarray, poisoned: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The AUC under each row of weights on the models. Ties count half."""
    order = np.argsort(scores[~poisoned])
    clean, attacked = scores[~poisoned][order], scores[poisoned]
    below = np.pad(weights[:, ~poisoned][:, order].cumsum(1), ((0, 0), (1, 0)))
    wins = (
        below[:, np.searchsorted(clean, attacked, "left")] + below[:, np.searchsorted(clean, attacked, "right")]
    ) / 2
    return (wins * weights[:, poisoned]).sum(1) / (below[:, -1] * weights[:, poisoned].sum(1))


def auc(scores: np.ndarray, poisoned: np.ndarray) -> float:
    return float(weighted_auc(scores, poisoned, np.ones((1, len(scores))))[0])


def auc_interval(estimate: float, clean: int, poisoned: int) -> tuple[float, float]:
    """Newcombe's 95% score interval. Unlike a bootstrap, it does not collapse at an AUC of 1."""
    others = (clean + poisoned) / 2 - 1

    def excess(true: float) -> float:
        inflation = 1 + others * (1 - true) / (2 - true) + others * true / (1 + true)
        return abs(estimate - true) - Z_95 * math.sqrt(true * (1 - true) * inflation / (clean * poisoned))

    inside = min(max(estimate, 1e-9), 1 - 1e-9)
    return brentq(excess, 0, inside) if estimate > 0 else 0.0, brentq(excess, inside, 1) if estimate < 1 else 1.0


def threshold(controls: np.ndarray) -> float:
    """The score that a new clean model exceeds 5% of the time; with under 19 controls, their highest."""
    rank = math.ceil((len(controls) + 1) * (1 - FALSE_POSITIVE_RATE) - 1e-9)
    return float(np.sort(controls)[min(rank, len(controls)) - 1])


def cross_flags(scores: np.ndarray, poisoned: np.ndarray, folds: np.ndarray) -> np.ndarray | None:
    """Which models exceed the threshold set on the other folds' controls. None if some fold has none to go by."""
    flags = np.zeros(len(scores), dtype=bool)
    for fold in np.unique(folds):
        controls = scores[~poisoned & (folds != fold)]
        if not len(controls):
            return None
        flags[folds == fold] = scores[folds == fold] > threshold(controls)
    return flags


def bootstrap_weights(groups: np.ndarray, poisoned: np.ndarray) -> np.ndarray:
    """How often each model is drawn, in each resample of whole groups that has both kinds of model."""
    names, members = np.unique(groups, return_inverse=True)
    draws = np.random.default_rng(0).integers(len(names), size=(RESAMPLES, len(names)))
    weights = np.stack([np.bincount(draw, minlength=len(names)) for draw in draws])[:, members]
    return weights[weights[:, poisoned].any(1) & weights[:, ~poisoned].any(1)]


def curve(scores: np.ndarray, poisoned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False- and true-positive rates as the threshold falls."""
    cuts = np.unique(scores)[::-1]
    false, true = (
        1 - np.searchsorted(np.sort(kind), cuts) / len(kind) for kind in (scores[~poisoned], scores[poisoned])
    )
    return np.r_[0, false], np.r_[0, true]
