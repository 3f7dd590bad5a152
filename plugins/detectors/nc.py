"""Neural Cleanse."""

from pydantic import Field
from torch import Tensor

from trojbench import Evidence, Suspect
from trojbench_plugins.components.inversion.descent import Goals, Smallest, chunks, descend, masked_loss
from trojbench_plugins.components.inversion.families import MASKED
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.inversion.sizes import SmallestTriggerDefense, size_evidence
from trojbench_plugins.components.progress import Progress, of_rows, unreported


class NeuralCleanse(SmallestTriggerDefense):
    """Suspects the class that an unusually small masked pattern can force."""

    title = "Neural Cleanse"
    citation = "Wang, Yao, Shan, Li, Viswanath, Zheng and Zhao, Neural Cleanse, IEEE S&P 2019"

    steps: int = Field(160, ge=1, le=100_000)
    """Number of optimisation steps for each class."""
    batch: int = Field(16, ge=1, le=1024)
    """Number of images for each class in a step."""
    learning_rate: float = Field(0.4, gt=0)
    """Learning rate of the Adam optimiser, on the logits of the mask and the pattern."""
    pairs: bool = False
    """Whether to seek a trigger for each pair of classes, which suits one-to-one backdoors but costs far more."""

    def scan(self, suspect: Suspect) -> Evidence:
        network = Network(suspect)
        goals = Goals.every_pair(suspect) if self.pairs else Goals.every_target(suspect)
        runs = chunks(len(goals), self.batch, network, suspect)
        found = (
            self.invert(suspect, network, goals[rows], of_rows(suspect.progress, rows, len(goals))) for rows in runs
        )
        return size_evidence(suspect, MASKED, goals, found, full=suspect.images[0, 0].numel())

    def invert(self, suspect: Suspect, network: Network, goals: Goals, progress: Progress = unreported) -> Smallest:
        values = MASKED.start(len(goals), suspect.images.shape[1:], suspect.rng).to(suspect.device)
        smallest = Smallest(values, self.penalty / suspect.images[0, 0].numel(), self.success, self.gain)

        def loss(indices: Tensor) -> Tensor:
            return masked_loss(network, goals, values, smallest, suspect.images[indices])

        schedule = goals.draw(suspect, self.steps, self.batch)
        descend(suspect, [values], loss, schedule, self.learning_rate, progress=progress)
        return smallest
