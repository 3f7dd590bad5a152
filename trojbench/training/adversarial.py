"""The PGD attack, for adversarial training and for measuring it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Keep BatchNorm's statistics still while an attack probes the model."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def pgd(model: nn.Module, images: Tensor, labels: Tensor, radius: float, steps: int, rng: torch.Generator) -> Tensor:
    """Raise the loss within an L-infinity ball, from a random start."""
    low, high = (images - radius).clamp(min=0), (images + radius).clamp(max=1)
    noise = torch.rand(images.shape, generator=rng, device=rng.device).to(images.device)
    attacked = (images + radius * (2 * noise - 1)).clamp(low, high)
    step = radius * min(1.25, 2.5 / steps)
    with evaluating(model), torch.enable_grad():
        for _ in range(steps):
            attacked.requires_grad_()
            loss = functional.cross_entropy(model(attacked), labels, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, attacked)
            attacked = (attacked.detach() + step * gradient.sign()).clamp(low, high)
    return attacked
