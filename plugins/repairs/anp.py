"""Adversarial Neuron Pruning."""

import copy

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Suspect
from trojbench_plugins.components.channel_masks import ChannelMask, batch_norms
from trojbench_plugins.components.tuning import TuningRepair


class AdversarialNeuronPruning(TuningRepair):
    """Prunes the channels through which a small, adversarial change of the neurons does most harm."""

    title = "ANP, adversarial neuron pruning"
    citation = "Wu and Wang, Adversarial Neuron Pruning Purifies Backdoored Deep Models, NeurIPS 2021"

    lr: float = Field(0.2, gt=0)
    """Learning rate of the SGD optimiser on the channel mask."""
    radius: float = Field(0.4, ge=0, le=1)
    """The most that the adversary changes a channel's scale or shift, as a share of it."""
    clean_weight: float = Field(0.2, ge=0, le=1)
    """Weight of the loss without the adversary. The loss with it has the rest."""
    threshold: float = Field(0.2, ge=0, lt=1)
    """Channels whose mask ends at or below this are pruned."""

    def check(self, suspect: Suspect) -> None:
        batch_norms(suspect.model)

    def repair(self, suspect: Suspect) -> nn.Module:
        # A copy, since training mode moves BatchNorm's statistics.
        mask = ChannelMask(copy.deepcopy(suspect.model).requires_grad_(False).train())

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            def error(noise: Tensor | None = None) -> Tensor:
                return functional.cross_entropy(mask.logits(images, noise), labels)

            start = self.radius * (2 * torch.rand(2, len(mask.values), generator=suspect.rng) - 1)
            start = start.to(suspect.device).requires_grad_()
            (gradient,) = torch.autograd.grad(error(start), start)
            worst = (start.detach() + self.radius * gradient.sign()).clamp(-self.radius, self.radius)
            return self.clean_weight * error() + (1 - self.clean_weight) * error(worst)

        self.minimise(suspect, self.sgd([mask.values], weight_decay=0), loss, decay=False, after_step=mask.clip)
        return mask.prune(suspect.model, self.threshold)
