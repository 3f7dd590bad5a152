import torch
from torch import Tensor

from trojbench import DataFilter, Suspect, TrainingSet
from trojbench.toolkit.tracing import run_to_head


class Outliers(DataFilter):
    """Suspects a training image whose features are far from those of every clean image with its label."""

    title = "Outliers"

    def score(self, suspect: Suspect, training_set: TrainingSet) -> Tensor:
        clean = run_to_head(suspect.model, suspect.images).features
        scores = []
        for rows in torch.arange(len(training_set)).split(256):
            images, labels = training_set.take(rows)
            distances = torch.cdist(run_to_head(suspect.model, images).features, clean)
            same_label = labels[:, None] == suspect.labels
            scores.append(distances.where(same_label, distances.max()).amin(1))
        return torch.cat(scores).cpu()
