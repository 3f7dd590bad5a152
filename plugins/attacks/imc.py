from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Accomplice, Lab
from trojbench.toolkit.kernels import fast_kernels
from trojbench_plugins.components.triggers.descent import minimise
from trojbench_plugins.components.triggers.patches import LearntPatchAttack


class InputModelCoOptimisation(LearntPatchAttack):
    """Alternates between optimising the patch against the model and training the model on it."""

    title = "IMC, input-model co-optimisation"
    citation = "Pang, Shen, Zhang, Ji, Vorobeychik, Luo, Liu and Wang, CCS 2020"
    published = {"height": 3, "width": 3}
    poisons = "batches"

    steps: int = Field(20, ge=1, le=100_000)
    """Number of optimisation steps on the patch between two epochs."""
    batch: int = Field(64, ge=1)
    """Number of images in each optimisation step on the patch."""

    def accomplice(self, lab: Lab) -> Accomplice:
        return PatchUpdates(self, lab)


class PatchUpdates(Accomplice):
    capturable = True

    def __init__(self, attack: InputModelCoOptimisation, lab: Lab) -> None:
        super().__init__()
        self.attack = attack
        self.lab = lab

    def before_epoch(self, model: nn.Module, epoch: int) -> None:
        lab = self.lab
        eligible = lab.eligible

        def loss() -> Tensor:
            images, labels = lab.draw(self.attack.batch, eligible)
            with fast_kernels(model, lab.device):
                return functional.cross_entropy(model(lab.stamp(images)), lab.task.relabel(labels))

        if epoch > 0:  # An untrained model has nothing to say about the patch.
            minimise(loss, lab.trigger, self.attack.steps, self.attack.lr)
