"""The classifier that `topo` and `corr` share."""

import warnings

import numpy as np

from trojbench import Scorer

KEPT_FEATURES = 16
HIDDEN_UNITS = 16
WEIGHT_DECAY = 3.0


def fit_perceptron(features: np.ndarray, poisoned: np.ndarray) -> Scorer:
    """A small MLP on the standardised features whose class means lie furthest apart."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier
    from sklearn.preprocessing import StandardScaler
    from sklearn.utils.class_weight import compute_sample_weight

    poisoned = np.asarray(poisoned, dtype=bool)
    scaler = StandardScaler().fit(features)
    scaled = scaler.transform(features).astype(np.float64)
    gaps = np.abs(scaled[poisoned].mean(0) - scaled[~poisoned].mean(0))
    kept = np.argsort(-gaps, kind="stable")[:KEPT_FEATURES]
    network = MLPClassifier([HIDDEN_UNITS], "tanh", solver="lbfgs", alpha=WEIGHT_DECAY, max_iter=100, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(scaled[:, kept], poisoned, sample_weight=compute_sample_weight("balanced", poisoned))
    return lambda rows: network.predict_proba(scaler.transform(rows)[:, kept])[:, 1]
