"""Reconstructive Neuron Pruning."""

import copy

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Suspect
from trojbench_plugins.components.channel_masks import ChannelMask, batch_norms
from trojbench_plugins.components.tuning import TuningRepair

LARGEST_GRADIENT = 20


class ReconstructiveNeuronPruning(TuningRepair):
    """Unlearns the clean images, and prunes the channels that must be turned down to win them back."""

    title = "RNP, reconstructive neuron pruning"
    citation = "Li, Lyu, Ma, Koren, Lyu, Li and Jiang, Reconstructive Neuron Pruning, ICML 2023"
    version = 2

    steps: int = Field(80, ge=1, le=1_000_000)
    """Number of steps of the recovery. The unlearning takes at most as many."""
    batch: int = Field(128, ge=2, le=8192)
    """Number of images in each step."""
    lr: float = Field(0.04, gt=0)
    """Learning rate of the SGD optimiser on the channel mask: the authors' 0.2, times their loss weight of 0.2."""
    unlearning_lr: float = Field(0.01, gt=0)
    """Learning rate of the SGD optimiser in the unlearning."""
    unlearnt_accuracy: float = Field(0.2, gt=0, lt=1)
    """The unlearning stops once a batch's accuracy has fallen to this."""
    threshold: float = Field(0.2, ge=0, lt=1)
    """Channels whose mask ends at or below this are pruned."""

    def check(self, suspect: Suspect) -> None:
        batch_norms(suspect.model)

    def repair(self, suspect: Suspect) -> nn.Module:
        mask = ChannelMask(self.unlearnt(suspect).requires_grad_(False))

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            return functional.cross_entropy(mask.logits(images), labels)

        self.minimise(suspect, self.sgd([mask.values], weight_decay=0), loss, decay=False, after_step=mask.clip)
        return mask.prune(suspect.model, self.threshold)

    def unlearnt(self, suspect: Suspect) -> nn.Module:
        """A copy that has ascended the loss on the clean images."""
        model, accuracies = copy.deepcopy(suspect.model).train(), []

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            logits = model(images)
            accuracies.append(float(logits.argmax(1).eq(labels).float().mean()))
            return -functional.cross_entropy(logits, labels)

        def clip(*_: object) -> None:
            nn.utils.clip_grad_norm_(model.parameters(), LARGEST_GRADIENT)

        optimiser = torch.optim.SGD(model.parameters(), self.unlearning_lr, momentum=0.9, weight_decay=5e-4)
        optimiser.register_step_pre_hook(clip)
        self.minimise(
            suspect, optimiser, loss, decay=False, after_step=lambda: accuracies[-1] <= self.unlearnt_accuracy
        )
        return model
