"""SCALE-UP."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Suspect
from trojbench_plugins.components.input_filters import FastModel, PreparedFilter


class ScaleUp(PreparedFilter):
    """Multiplies an input's pixels by several factors, and suspects it if its label stays the same."""

    title = "SCALE-UP, scaled prediction consistency"
    citation = "Guo, Li, Chen, Guo, Sun and Liu, SCALE-UP, ICLR 2023"

    factors: tuple[Annotated[float, Field(gt=1)], ...] = Field((3, 5, 7, 9, 11), min_length=1)
    """The factors by which the pixels are multiplied, before they are clipped."""
    standardise: bool = True
    """Whether to compare an input with clean images of its predicted class, as in the paper's data-limited setting."""

    def prepare(self, suspect: Suspect) -> nn.Module:
        scorer = Consistency(FastModel(suspect), self.factors, suspect.classes).to(suspect.device)
        if self.standardise:
            clean = scorer(suspect.images)
            for label in range(suspect.classes):
                own = clean[suspect.labels == label]
                # A class whose images all score alike has no spread to divide by, so all the images stand in for it.
                known = own if len(own.unique()) > 1 else clean
                scorer.means[label], scorer.spreads[label] = known.mean(), float(known.std(correction=0)) or 1
        return scorer


class Consistency(nn.Module):
    def __init__(self, model: nn.Module, factors: tuple[float, ...], classes: int) -> None:
        super().__init__()
        self.model, self.factors = model, factors
        self.means, self.spreads = nn.Buffer(torch.zeros(classes)), nn.Buffer(torch.ones(classes))

    def forward(self, images: Tensor) -> Tensor:
        labels = self.model(images).argmax(1)
        kept = [self.model((factor * images).clamp_(max=1)).argmax(1) == labels for factor in self.factors]
        return (torch.stack(kept).float().mean(0) - self.means[labels]) / self.spreads[labels]
