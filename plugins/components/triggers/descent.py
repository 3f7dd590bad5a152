"""The optimisation that attacks run themselves."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def minimise(loss: Callable[[], Tensor], module: nn.Module, steps: int, lr: float) -> None:
    """Adam on the parameters of `module`. No other model's gradients are touched."""
    parameters = list(module.requires_grad_().parameters())
    optimiser = torch.optim.Adam(parameters, lr, fused=True)
    for _ in range(steps):
        loss().backward(inputs=parameters)
        optimiser.step()
        optimiser.zero_grad()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values[mask]`, or 0, with no shape that depends on the mask."""
    return (values * mask).sum() / mask.sum().clamp(min=1)
