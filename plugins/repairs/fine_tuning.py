"""Plain fine-tuning."""

from torch import Tensor, nn
from torch.nn import functional

from trojbench import Suspect
from trojbench_plugins.components.tuning import TuningRepair


class FineTuning(TuningRepair):
    """Trains every weight on the clean images, in the hope that the backdoor is forgotten."""

    title = "Fine-Tuning"
    citation = "Liu, Xie and Srivastava, Neural Trojans, ICCD 2017"

    def repair(self, suspect: Suspect) -> nn.Module:
        model = suspect.model.train()

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            return functional.cross_entropy(model(images), labels)

        self.minimise(suspect, self.sgd(model.parameters()), loss)
        return model
