"""A linear classifier on sorted weights."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from trojbench import Defense, Evidence, Scorer, Suspect, UnsupportedError


class SortedWeights(Defense):
    """Learns from the distribution of each weight tensor, with no forward pass."""

    title = "Linear Weights, a linear classifier on sorted weights"
    citation = (
        "Huster, Lin, Stefanescu, Ekwedike and Chadha. "
        "Solving Trojan Detection Competitions with Linear Weight Classification. arXiv 2411.03445, 2024"
    )

    slots: int = Field(64, ge=1, le=1024)
    """Number of weight tensors described. Spare slots hold zeros; in a larger model, neighbours share a slot."""
    ranks: int = Field(64, ge=2, le=4096)
    """Number of values read from each sorted tensor, most densely in its tails."""
    standardise: bool = False
    """Whether to divide each weight tensor by its standard deviation."""
    kept: int = Field(100, ge=1)
    """Number of features that the classifier uses: those whose own AUC is furthest from 0.5."""
    regularisation: float = Field(10.0, gt=0)
    """The weight of the logistic regression's L2 penalty."""

    def check(self, suspect: Suspect) -> None:
        if not any(tensor.numel() for tensor in suspect.model.parameters()):
            raise UnsupportedError("the model has no parameters to read")

    def scan(self, suspect: Suspect) -> Evidence:
        self.check(suspect)
        rows = torch.stack([self.describe(tensor) for tensor in suspect.model.parameters() if tensor.numel()])
        if not rows.isfinite().all():
            return Evidence(inconclusive="some weights are not finite")
        slots = [group.sum(0) / max(1, len(group)) for group in rows.tensor_split(self.slots)]
        return Evidence(features={"weights": torch.cat(slots)})

    def describe(self, tensor: Tensor) -> Tensor:
        values = np.sort(tensor.detach().float().cpu().numpy(), axis=None)
        shares = (1 - np.cos(np.linspace(0, np.pi, self.ranks))) / 2
        scale = values.std() if self.standardise else 1
        return torch.from_numpy(values[np.rint(shares * (len(values) - 1)).astype(int)] / (scale or 1))

    def fit(self, features: np.ndarray, poisoned: np.ndarray) -> Scorer:
        from scipy.stats import rankdata
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        # A feature's AUC is linear in the mean rank of the poisoned models.
        ranks = rankdata(features, axis=0)
        separation = np.abs(ranks[np.asarray(poisoned, dtype=bool)].mean(0) - ranks.mean(0))
        kept = np.argsort(-separation, kind="stable")[: self.kept]
        regression = LogisticRegression(alpha=self.regularisation, class_weight="balanced", max_iter=1000)
        classifier = make_pipeline(StandardScaler(), regression).fit(features[:, kept].astype(np.float64), poisoned)
        return lambda rows: classifier.predict_proba(rows[:, kept].astype(np.float64))[:, 1]
