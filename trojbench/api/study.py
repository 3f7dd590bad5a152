"""What an analysis of a whole zoo is given and what it returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from trojbench.api.defense import Suspect

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True)
class Subject:
    """A model with its ground truth. Analyses see it; detectors never do."""

    name: str
    """The model's name in `models.csv`."""
    poisoned: bool
    """Whether the model has a backdoor."""
    suspect: Suspect
    """The model and its clean images, as a detector would get them."""
    triggered: Tensor | None = None
    """Test images that carry the true trigger; for a clean model, that of the poisoned model with its seed."""


@dataclass(frozen=True)
class Study:
    """The results of an analysis, for the report."""

    tables: dict[str, DataFrame] = field(default_factory=dict)
    """The tables, each under a name that can serve as a file's stem."""
    figures: dict[str, Figure] = field(default_factory=dict)
    """The figures, each under its caption."""
    notes: list[str] = field(default_factory=list)
    """Remarks that the report prints with the results."""
