"""Implicit Backdoor Adversarial Unlearning."""

import math
from collections.abc import Callable
from functools import partial

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trojbench import Suspect
from trojbench_plugins.components.tuning import TuningRepair

INNER_STEP = 0.1
"""Of the gradient descent whose fixed point the perturbation is taken to be."""


class ImplicitUnlearning(TuningRepair):
    """Finds one perturbation that misleads the model on all images, and unlearns it by an implicit hypergradient."""

    title = "I-BAU, implicit backdoor adversarial unlearning"
    citation = (
        "Zeng, Chen, Park, Mao, Jin and Jia, Adversarial Unlearning of Backdoors via Implicit Hypergradient, ICLR 2022"
    )

    rounds: int = Field(5, ge=1, le=10_000)
    """Number of perturbations to find and unlearn, one after another."""
    steps: int = Field(10, ge=1, le=1_000_000)
    """Number of steps of the search in each round. The unlearning takes as many."""
    lr: float = Field(1e-4, gt=0)
    """Learning rate of the Adam optimiser on the model."""
    search_lr: float = Field(10.0, gt=0)
    """Learning rate of the search for the perturbation."""
    penalty: float = Field(0.001, ge=0)
    """Weight of the perturbation's squared norm."""
    iterations: int = Field(5, ge=1, le=1000)
    """Number of fixed-point iterations for each hypergradient."""
    share: float = Field(0.01, gt=0, le=1)
    """The share of a batch that wears the perturbation in the unlearning."""

    def repair(self, suspect: Suspect) -> nn.Module:
        model = suspect.model
        optimiser = torch.optim.Adam(model.parameters(), self.lr)
        # Fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            for _ in range(self.rounds):
                change = torch.zeros_like(suspect.images[0], requires_grad=True)
                search = torch.optim.SGD([change], self.search_lr)
                self.minimise(suspect, search, partial(self.inner_loss, model, change), decay=False)
                self.minimise(suspect, optimiser, partial(self.outer_loss, model, change), decay=False)
        return model

    def inner_loss(self, model: nn.Module, change: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        return self.penalty * change.square().sum() - functional.cross_entropy(model(images + change), labels)

    def outer_loss(self, model: nn.Module, change: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        worn, plain = images.tensor_split([math.ceil(self.share * len(images))])
        outer = functional.cross_entropy(model(torch.cat([worn + change, plain])), labels)
        return with_response(outer, partial(self.inner_loss, model, change, images, labels), change, self.iterations)


def with_response(outer: Tensor, inner: Callable[[], Tensor], change: Tensor, iterations: int) -> Tensor:
    """A loss whose gradient for the weights is the hypergradient: it counts how `inner`'s minimum moves with them."""
    (direct,) = torch.autograd.grad(outer, change, retain_graph=True)
    stepped = change - INNER_STEP * torch.autograd.grad(inner(), change, create_graph=True)[0]
    response = direct
    for _ in range(iterations - 1):
        response = direct + torch.autograd.grad(stepped, change, response, retain_graph=True)[0]
    return outer + (stepped * response).sum()
