"""What is kept of each model: its diagrams, cycles and convergence."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trojbench.api.study import Subject
from trojbench_plugins.components.correlations import persistence
from trojbench_plugins.components.correlations.persistence import Diagram
from trojbench_plugins.components.correlations.probing import PILOT_STIMULI
from trojbench_plugins.components.correlations.stimuli import batch_size, choose_neurons, record
from trojbench_plugins.detectors.topo import Topological
from trojbench_plugins.topology.cycles import Cycle, representative_cycles

PERTURBED = "perturbed images"
TRIGGERED = "test images with the true trigger"
DETECTOR = Topological(variant="pooled")
CLEAN_IMAGES = 1000
TRIGGERED_IMAGES = 250
KEPT_CYCLES = 5
SAMPLE_SIZES = (32, 128, 512, 2048, 8192, 32768)


@dataclass(frozen=True)
class Shape:
    """The topology of one model on one kind of input."""

    model: str
    group: str
    inputs: str
    diagram: Diagram
    cycles: list[Cycle]
    """The most persistent ones."""
    layers: np.ndarray
    """The layer of each neuron that the cycles' edges index."""
    convergence: dict[int, Diagram]
    """The diagram of a random sample of the inputs, by its size."""

    def edge_lengths(self) -> np.ndarray:
        """How many layers each edge of the kept cycles spans."""
        return np.array([np.ptp(self.layers[edge]) for cycle in self.cycles for edge in cycle.edges], dtype=int)


def bottleneck(first: np.ndarray, second: np.ndarray) -> float:
    """The bottleneck distance between two sets of bars, within 1%."""
    from gudhi.hera import bottleneck_distance

    return float(bottleneck_distance(first, second, delta=0.01))


def distances(activations: Tensor) -> np.ndarray:
    return 1 - persistence.pearson(activations).numpy()


def measure(subject: Subject, seed: int, resample: bool) -> list[Shape]:
    # Every model gets the same draws, so that differences come from the models.
    rng = torch.Generator().manual_seed(seed)
    suspect = replace(subject.suspect, rng=rng)
    seen = {PERTURBED: DETECTOR.probe(suspect)}
    if subject.triggered is not None and len(subject.triggered):
        clean = _draw(suspect.images, CLEAN_IMAGES, rng)
        images = torch.cat([clean, _draw(subject.triggered, TRIGGERED_IMAGES, rng).to(suspect.device)])
        pilot = record(suspect.model, _draw(images, PILOT_STIMULI, rng).split(batch_size(images)))
        neurons = choose_neurons(pilot, DETECTOR.neurons)
        seen[TRIGGERED] = record(suspect.model, images.split(batch_size(images)), neurons)

    shapes = []
    for inputs, recording in seen.items():
        activations = recording.activations.flatten(0, -2)
        matrix = distances(activations)
        sizes = SAMPLE_SIZES if resample and inputs == PERTURBED else ()
        samples = {size: torch.randint(len(activations), (size,), generator=rng) for size in sizes}
        shape = Shape(
            model=subject.name,
            group="poisoned" if subject.poisoned else "clean",
            inputs=inputs,
            diagram=persistence.diagram(matrix),
            cycles=representative_cycles(matrix)[:KEPT_CYCLES],
            layers=recording.layers[persistence.responsive(activations)].numpy(),
            convergence={size: persistence.diagram(distances(activations[rows])) for size, rows in samples.items()},
        )
        shapes.append(shape)
    return shapes


def _draw(images: Tensor, count: int, rng: torch.Generator) -> Tensor:
    return images[torch.randperm(len(images), generator=rng)[:count].to(images.device)]
