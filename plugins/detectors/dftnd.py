"""DF-TND."""

from collections.abc import Callable

import torch
from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench_plugins.components.inversion.backward import Rectifiers
from trojbench_plugins.components.inversion.descent import chunks, repeat
from trojbench_plugins.components.inversion.families import Masked, Trigger
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.inversion.neurons import NeuronDefense, layers_in_order, read_neurons
from trojbench_plugins.components.progress import Progress, between, of_rows
from trojbench_plugins.components.sampling import spread_sample

FLOOR = 1e-6
"""Of the mask. At exactly 0 the pattern would have no gradient, and a pixel could only ever start by darkening."""


class Boxed(Masked):
    """The values are the mask and the pattern themselves, which a projection keeps within [0, 1]."""

    def mask(self, values: Tensor) -> Tensor:
        return values[:, :1]

    def pattern(self, values: Tensor) -> Tensor:
        return values[:, 1:]


BOXED = Boxed()


class DataFreeDetector(NeuronDefense):
    """Finds sparse changes that excite the penultimate neurons, and suspects the class whose logit they raise."""

    version = 2
    title = "DF-TND, the data-free Trojan network detector"
    citation = "Wang, Zhang, Liu, Chen, Xiong and Wang, Practical Detection of Trojan Neural Networks, ECCV 2020"

    seeds: int = Field(10, ge=1, le=1024)
    """Number of images that the search starts from."""
    clean_seeds: bool = False
    """Whether to start the search from clean images instead of noise."""
    steps: int = Field(100, ge=1, le=100_000)
    """Number of optimisation steps in each of the two rounds."""
    learning_rate: float = Field(0.1, gt=0)
    """How far each value of the mask and the pattern moves in a step."""
    penalty: float = Field(25.0, ge=0)
    """Weight of the mask's share of the image, against the weighted activation."""
    weight_rate: float = Field(0.005, ge=0)
    """Step size of the gradient ascent on the neurons' weights."""

    @property
    def needs_images(self) -> bool:
        return self.clean_seeds

    def scan(self, suspect: Suspect) -> Evidence:
        network = Network(suspect)
        channels, *sides = suspect.images.shape[1:]
        if self.clean_seeds:
            seeds = suspect.images[spread_sample(suspect, self.seeds)][:, None]
        else:
            seeds = torch.rand(self.seeds, 1, channels, *sides, generator=suspect.rng).to(suspect.device)

        penultimate = reader(network, suspect.images[:2])
        width = penultimate(seeds[:1]).shape[1]
        weights = seeds.new_full((len(seeds), width), 1 / width)
        values = seeds.new_full((len(seeds), 1 + channels, *sides), FLOOR)
        for half in (between(suspect.progress, 0, 0.5), between(suspect.progress, 0.5, 1)):
            # The second round starts from the seeds' mean, which keeps what they agree on.
            values[:] = values.mean(0)
            for rows in chunks(len(seeds), 1, network, suspect):
                progress = of_rows(half, rows, len(seeds))
                values[rows] = self.excite(
                    suspect, penultimate, seeds[rows], values[rows].clone(), weights[rows], progress
                )

        rises = (network.logits(BOXED.apply(values, seeds)) - network.logits(seeds))[:, 0]
        strongest = rises[:, rises.mean(0).argmax()].argmax()
        trigger = Trigger(BOXED, values[strongest])
        return Evidence(class_scores=rises.mean(0), trigger=trigger, unfinished=suspect.out_of_time())

    def excite(
        self,
        suspect: Suspect,
        penultimate: Callable[[Tensor], Tensor],
        seeds: Tensor,
        values: Tensor,
        weights: Tensor,
        progress: Progress,
    ) -> Tensor:
        """Optimise each seed's `values` and `weights` in place, and return the first."""

        def step(_: Tensor) -> None:
            with torch.enable_grad():
                activations = penultimate(BOXED.apply(values, seeds))
                sparsity = self.penalty * BOXED.mask(values).mean((1, 2, 3)).sum()
                (gradient,) = torch.autograd.grad((weights * activations).sum() - sparsity, values)
            with torch.no_grad():
                values.add_(gradient.sign(), alpha=self.learning_rate).clamp_(FLOOR, 1)
                weights.copy_(onto_simplex(weights + self.weight_rate * activations))

        repeat(suspect, [values], step, torch.arange(self.steps, device=suspect.device), progress)
        return values


def reader(network: Network, sample: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from seeds x 1 images to their penultimate neurons."""
    with Rectifiers() as counted:
        head = layers_in_order(network, sample)[-1]

    def penultimate(images: Tensor) -> Tensor:
        # A backdoor's neuron may be silent without its trigger, so the last ReLU must not block the gradient.
        with Rectifiers(open_from=counted.calls - 1):
            return read_neurons(network, [head], images)[1][head][:, 0]

    return penultimate


def onto_simplex(rows: Tensor) -> Tensor:
    """The nearest rows that are not negative and sum to 1."""
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    level = ((rows.sort(descending=True).values.cumsum(1) - 1) / counts).amax(1, keepdim=True)
    return (rows - level).clamp(min=0)
