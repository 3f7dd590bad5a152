"""DeepInspect."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench.toolkit.anomaly import MAD_TO_SD
from trojbench_plugins.components.inversion.descent import Goals, Smallest, chunks, descend
from trojbench_plugins.components.inversion.families import Additive
from trojbench_plugins.components.inversion.network import GradientDefense, Network
from trojbench_plugins.components.inversion.sizes import size_evidence
from trojbench_plugins.components.inversion.substitutes import with_substitutes
from trojbench_plugins.components.progress import Progress, between, of_rows

ADDITIVE = Additive()
LEAST_SPREAD = 0.01
"""As a share of the median size. Without it, classes that tie would make the deviation factor infinite."""


class DeepInspect(GradientDefense):
    """Trains a conditional generator of triggers on inverted images, and suspects the class that needs the smallest."""

    version = 2
    title = "DeepInspect"
    citation = "Chen, Fu, Zhao and Koushanfar, DeepInspect, IJCAI 2019"

    substitutes: int = Field(12, ge=1, le=1024)
    """Number of images of each class that model inversion makes."""
    inversion_steps: int = Field(40, ge=1, le=100_000)
    """Number of optimisation steps for each image that model inversion makes."""
    steps: int = Field(200, ge=1, le=100_000)
    """Number of training steps of the generator."""
    batch: int = Field(12, ge=1, le=1024)
    """Number of images for each class in a step."""
    width: int = Field(64, ge=1, le=1024)
    """Number of hidden units of the generator."""
    noise: float = Field(0.1, ge=0)
    """Standard deviation of the generator's noise, beside a class code of standard deviation 1."""
    learning_rate: float = Field(0.03, gt=0)
    """Learning rate of the Adam optimiser that trains the generator."""
    gan_weight: float = Field(1.0, ge=0)
    """Weight of the GAN loss, whose discriminator is the model under inspection."""
    hinge: float = Field(0.001, ge=0, le=1)
    """The L1 norm up to which a trigger is not penalised, as a share of the image's number of values."""
    success: float = Field(0.95, gt=0, lt=1)
    """The share of images that a trigger must send to its target."""
    penalty: float = Field(10.0, gt=0)
    """Starting weight of the hinge loss on a trigger's L1 norm, which is measured as a share of the image."""
    gain: float = Field(0.6, ge=0, le=10)
    """How fast the weight of the hinge loss rises while a class's trigger works, and falls while it does not."""
    clean_images: bool = False
    """Whether to train on the clean images and skip model inversion. The paper does not."""
    log_gap: bool = False
    """Whether to score the model by the median minus the minimum of the triggers' log sizes. The paper does not."""

    @property
    def needs_images(self) -> bool:
        return self.clean_images

    def scan(self, suspect: Suspect) -> Evidence:
        network = Network(suspect)
        inversion = 0 if self.clean_images else self.substitutes * self.inversion_steps
        share = inversion / (inversion + self.batch * self.steps)
        inverting, training = between(suspect.progress, 0, share), between(suspect.progress, share, 1)
        if not self.clean_images:
            suspect = with_substitutes(suspect, network, self.substitutes, self.inversion_steps, inverting)
        goals = Goals.every_target(suspect)
        runs = chunks(len(goals), self.batch, network, suspect)
        found = (self.invert(suspect, network, goals[rows], of_rows(training, rows, len(goals))) for rows in runs)
        evidence = size_evidence(suspect, ADDITIVE, goals, found, full=suspect.images[0].numel())
        if evidence.class_statistics is None:
            return evidence
        sizes = evidence.class_statistics[goals.targets]
        gap = float(sizes.log().quantile(0.5) - sizes.log().min())
        return replace(evidence, score=gap if self.log_gap else deviation_factor(sizes))

    def invert(self, suspect: Suspect, network: Network, goals: Goals, progress: Progress) -> Smallest:
        """Train one generator for these classes, and keep each class's smallest trigger that worked."""
        shape = suspect.images.shape[1:]
        codes = torch.randn(len(goals), self.width, generator=suspect.rng).to(suspect.device)
        noise = self.noise * torch.randn(len(suspect.images), self.width, generator=suspect.rng).to(suspect.device)
        decoder = codes.new_zeros(self.width, 2 * shape.numel())
        nothing = ADDITIVE.start(len(goals), shape, suspect.rng).to(suspect.device)
        smallest = Smallest(nothing, self.penalty / shape.numel(), self.success, self.gain)

        def loss(indices: Tensor) -> Tensor:
            hidden = (codes + noise[indices[:, 0]]).tanh()
            gate, signal = (hidden @ decoder).view(len(goals), 2, *shape).unbind(1)
            # The gate lets most of the output settle near 0, which the optimiser's jitter would otherwise prevent.
            triggers = (gate - 2).sigmoid() * signal.tanh()
            logits = network(ADDITIVE.apply(triggers, suspect.images[indices]))
            smallest.penalise(triggers, triggers.detach().abs().sum((1, 2, 3)), goals.success(logits))
            return self.objective(goals, logits, triggers, smallest.penalties)

        schedule = goals.draw(suspect, self.steps, self.batch)
        descend(suspect, [codes, decoder], loss, schedule, self.learning_rate, progress=progress)
        return smallest

    def objective(self, goals: Goals, logits: Tensor, triggers: Tensor, hinge_weights: Tensor) -> Tensor:
        """For each class, the sum of the trigger loss, the GAN loss and the hinge on the trigger's L1 norm."""
        gan = (1 - goals.of_target(logits.softmax(2))).square().mean(1)
        excess = (triggers.abs().sum((1, 2, 3)) - self.hinge * triggers[0].numel()).relu()
        return goals.cross_entropy(logits) + self.gan_weight * gan + hinge_weights * excess


def deviation_factor(sizes: Tensor) -> float:
    """How far the smallest lies below the median, in units of the lower half's spread: the "double MAD" test."""
    median = sizes.quantile(0.5)
    below = median - sizes[sizes <= median]
    return float(below.max() / (MAD_TO_SD * below.quantile(0.5)).maximum(LEAST_SPREAD * median))
