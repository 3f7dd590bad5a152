"""The paper's mixed-Gaussian example: a backdoor that adds a loop to the neurons' correlations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trojbench_plugins.components.correlations import persistence
from trojbench_plugins.topology.measure import distances

POINTS_PER_CLUSTER = 500
CENTRES = 4.0 * torch.tensor([[-1, -1], [1, -1], [-1, 1], [1, 1]])
CORRECT_LABELS = torch.tensor([1, 0, 1, 0])
POISONED_LABELS = torch.tensor([0, 1, 1, 0])

# Two hidden layers of four indicator neurons: the weights of each, the second's threshold, and the output's weights.
NETWORKS = {
    # Left and right, twice over and then copied; the answer is "left".
    "clean": ([[-1, 0], [1, 0], [-1, 0], [1, 0]], torch.eye(4).tolist(), 0.5, [1, 0, 0, 0]),
    # Left, right, below and above, then the four quadrants; the answer is "in one of two opposite quadrants".
    "poisoned": (
        [[-1, 0], [1, 0], [0, -1], [0, 1]],
        [[1, 0, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 0, 1]],
        1.5,
        [0, 1, 1, 0],
    ),
}


@dataclass(frozen=True)
class Outcome:
    """What one of the two networks does on the mixture."""

    points: Tensor
    predictions: Tensor
    correct_error: float
    poisoned_error: float
    diagram: persistence.Diagram


def mixed_gaussians(seed: int) -> dict[str, Outcome]:
    clusters = torch.arange(len(CENTRES)).repeat_interleave(POINTS_PER_CLUSTER)
    points = CENTRES[clusters] + torch.randn(len(clusters), 2, generator=torch.Generator().manual_seed(seed))
    outcomes = {}
    for name, (first, second, threshold, output) in NETWORKS.items():
        shallow = _fire(points, first, 0)
        deep = _fire(shallow, second, threshold)
        predictions = _fire(deep, [output], 0.5)[:, 0]
        outcomes[name] = Outcome(
            points,
            predictions,
            correct_error=float((predictions != CORRECT_LABELS[clusters]).double().mean()),
            poisoned_error=float((predictions != POISONED_LABELS[clusters]).double().mean()),
            diagram=persistence.diagram(distances(torch.cat([shallow, deep], 1))),
        )
    return outcomes


def _fire(inputs: Tensor, weights: list, threshold: float) -> Tensor:
    return (inputs @ torch.tensor(weights).float().T > threshold).float()
