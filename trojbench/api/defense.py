"""What a detector is given and what it returns."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from trojbench.api.method import Method

Scorer = Callable[[np.ndarray], np.ndarray]
"""Maps rows of features to one score each."""


@dataclass(frozen=True)
class Suspect:
    """A model under inspection. Nothing here tells whether or how it was attacked."""

    model: nn.Module
    """The model, frozen and in eval mode. It maps float32 images in [0, 1] to float32 logits."""
    images: Tensor
    """Clean images, N x C x H x W, on the model's device. They may cover only some classes."""
    labels: Tensor
    """The true labels of the clean images."""
    rng: torch.Generator
    """The generator to draw all randomness from. It is on the CPU, so draw there and then move to `device`."""
    deadline: float = math.inf
    """When the user's time budget ends, on the `time.monotonic` clock."""
    progress: Callable[[float], None] = lambda _: None
    """A long scan calls this now and then with the share of its work done, so that the user sees the time left."""

    @property
    def device(self) -> torch.device:
        return self.images.device

    @cached_property
    def classes(self) -> int:
        with torch.no_grad():
            return int(self.model(self.images[:1]).shape[1])

    def out_of_time(self) -> bool:
        """Whether the user's time budget is spent. A detector then returns what it has, marked `unfinished`."""
        return time.monotonic() > self.deadline


@dataclass(frozen=True)
class Evidence:
    """What a detector found. Higher always means more suspicious."""

    class_scores: Tensor | None = None
    """One score for each class as the target."""
    pair_scores: Tensor | None = None
    """One score for each source (row) and target (column), or NaN where a pair was not scanned."""
    score: float | None = None
    """The model's score. By default the largest class or pair score minus their median."""
    features: Mapping[str, Tensor] = field(default_factory=dict)
    """Named vectors, of the same length for every model, from which `Defense.fit` learns the model's score.
    Any `score` beside them becomes the part "own"."""
    class_statistics: Tensor | None = None
    """The raw statistic of each class, such as a mask's size, for the anomaly index. By default `class_scores`."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """Named components of the score. The tables judge each one alone as well."""
    target: int | None = None
    """The suspected target. By default the class with the highest score."""
    source: int | None = None
    """The suspected source, if the recovered trigger is meant for one class only."""
    trigger: Callable[[Tensor], Tensor] | None = None
    """The recovered trigger for the suspected target: a function from images to images."""
    inconclusive: str | None = None
    """Why there is no answer."""
    unfinished: bool = False
    """The deadline cut the scan short, so a low score means little."""
    share_done: float | None = None
    """The share of an unfinished scan's work that was done. The user is told how long all of it would take."""


class BaseDefense(Method):
    """What the five kinds of defense share."""

    @property
    def needs_images(self) -> bool:
        """If not, `scan` or `audit` may run it with no clean images. `suspect.images` then shows only their shape."""
        return True

    def check(self, suspect: Suspect) -> None:
        """Raise `UnsupportedError` to refuse this kind of model. Called before any training, and before each job."""


class Defense(BaseDefense):
    """A detector of backdoored models."""

    @abstractmethod
    def scan(self, suspect: Suspect) -> Evidence:
        """Inspect one model, leaving it as it was."""

    def fit(self, features: np.ndarray, poisoned: np.ndarray) -> Scorer:
        """Learn a score from one fold's `Evidence.features`, a row for each model. Must be deterministic."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        classifier = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))
        classifier.fit(features, poisoned)
        return lambda rows: classifier.predict_proba(rows)[:, 1]


class ZooDefense(Defense):
    """A detector that learns from labelled models themselves, not from features of them."""

    @abstractmethod
    def learn(self, zoo: Sequence[Suspect], poisoned: Tensor) -> dict[str, Tensor]:
        """Learn from one fold's models, which share an image shape and a class count."""

    @abstractmethod
    def judge(self, learnt: Mapping[str, Tensor], suspect: Suspect) -> float:
        """Score one model with what `learn` returned."""

    def scan(self, suspect: Suspect) -> Evidence:
        return Evidence(inconclusive="this detector needs a labelled zoo to learn from")
