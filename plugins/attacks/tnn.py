import torch
from pydantic import Field
from torch import Tensor

from trojbench import Lab
from trojbench.toolkit.tracing import run_to_head
from trojbench_plugins.components.triggers.descent import minimise
from trojbench_plugins.components.triggers.patches import LearntPatchAttack


class TrojanNN(LearntPatchAttack):
    """Shapes the patch to excite a trained model's best-connected neurons, then fine-tunes on it."""

    title = "TrojanNN"
    citation = "Liu, Ma, Aafer, Lee, Zhai, Wang and Zhang, NDSS 2018"
    victim = "fine-tuned"

    height: int = Field(6, ge=1)
    """Height of the patch, in pixels."""
    width: int = Field(6, ge=1)
    """Width of the patch, in pixels."""
    neurons: int = Field(2, ge=1)
    """Number of neurons in the penultimate layer that the patch is shaped to excite."""
    activation: float = Field(100, gt=0)
    """The activation that the patch should cause in the chosen neurons."""
    steps: int = Field(200, ge=0, le=100_000)
    """Number of optimisation steps on the patch."""

    def search(self, lab: Lab) -> None:
        model = lab.victim
        blank = torch.zeros(1, *lab.task.shape, device=lab.device)

        def features() -> Tensor:
            return run_to_head(model, lab.stamp(blank)).features[0]

        connections = run_to_head(model, blank).layer.get_parameter("weight").flatten(1).abs().sum(0)
        # A neuron that is silent at the start gives no gradient.
        chosen = (connections * (features() != 0)).argsort(descending=True)[: self.neurons]
        minimise(lambda: (features()[chosen] - self.activation).square().mean(), lab.trigger, self.steps, self.lr)
