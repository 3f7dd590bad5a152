"""Outliers among per-class statistics."""

import numpy as np
from numpy.typing import ArrayLike

MAD_TO_SD = 1.4826
MEAN_DEVIATION_TO_SD = 1.2533
OUTLIER_INDEX = 2.0


def anomaly_indices(statistics: ArrayLike) -> np.ndarray:
    """Each class's absolute deviation from the median, over 1.4826 x MAD. NaN where a class has no statistic."""
    values = np.asarray(statistics, dtype=float)
    known = np.isfinite(values)
    indices = np.full(values.shape, np.nan)
    if known.any():
        deviations = np.abs(values[known] - np.median(values[known]))
        # The MAD is 0 once most classes tie, which would make any other class infinitely odd.
        spread = MAD_TO_SD * np.median(deviations) or MEAN_DEVIATION_TO_SD * deviations.mean()
        indices[known] = deviations / spread if spread else 0.0
    return indices


def gap_to_median(scores: ArrayLike) -> float:
    values = np.asarray(scores, dtype=float)
    values = values[np.isfinite(values)]
    return float(values.max() - np.median(values))
