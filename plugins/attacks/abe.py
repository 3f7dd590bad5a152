import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from trojbench import Accomplice, Batch, Lab
from trojbench.toolkit.tracing import run_to_head
from trojbench_plugins.attacks.badnet import BadNet
from trojbench_plugins.components.triggers.descent import masked_mean


class AdversarialEmbedding(BadNet):
    """BadNet, while a discriminator is fooled into taking poisoned features for clean ones."""

    title = "ABE, the adversarial backdoor embedding"
    citation = "Tan and Shokri, EuroS&P 2020"

    weight: float = Field(0.1, ge=0)
    """Weight of the loss for fooling the discriminator, beside 1 for the classification loss."""
    warm_up: int = Field(1, ge=0)
    """Number of epochs in which the discriminator learns before the model starts trying to fool it."""

    def accomplice(self, lab: Lab) -> Accomplice:
        width = run_to_head(lab.victim, lab.take(lab.chosen[:1])[0]).features.shape[1]
        return Discriminator(self, width, lab.task.target)


class Discriminator(Accomplice):
    capturable = True
    weight: Tensor

    def __init__(self, attack: AdversarialEmbedding, width: int, target: int | None) -> None:
        super().__init__()
        self.attack = attack
        self.target = target
        hidden = [nn.Linear(width, 256), nn.LeakyReLU(0.2), nn.Linear(256, 128), nn.LeakyReLU(0.2)]
        self.judge = nn.Sequential(nn.LayerNorm(width), *hidden, nn.Linear(128, 1), nn.Flatten(0))
        self.register_buffer("weight", torch.zeros(()))

    def before_epoch(self, model: nn.Module, epoch: int) -> None:
        self.weight.fill_(self.attack.weight * (epoch >= self.attack.warm_up))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, features, _ = run_to_head(model, batch.images)
        # Against other classes, telling the poison apart would only mean reading its label.
        peers = ~batch.poisoned if self.target is None else ~batch.poisoned & (batch.labels == self.target)
        suspicion = self.judge(features.detach())
        judging = masked_mean(functional.softplus(-suspicion), batch.poisoned)
        judging = judging + masked_mean(functional.softplus(suspicion), peers)
        frozen = {name: parameter.detach() for name, parameter in self.judge.named_parameters()}
        fooling = masked_mean(functional.softplus(functional_call(self.judge, frozen, (features,))), batch.poisoned)
        return functional.cross_entropy(logits, batch.labels) + judging + self.weight * fooling
