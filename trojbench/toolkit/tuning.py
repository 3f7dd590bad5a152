"""Fine-tuning a model on a few images."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from trojbench.api.mitigation import Loss
from trojbench.toolkit.kernels import fast_kernels
from trojbench.toolkit.pixels import augment


def fine_tune(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    rng: torch.Generator,
    *,
    steps: int,
    lr: float,
    batch: int = 64,
    crop: int = 0,
    loss: Loss = functional.cross_entropy,
) -> nn.Module:
    """SGD with momentum and a cosine decay, in place. `crop` is the largest random shift, in pixels.

    The images are floats on the model's device. The model is returned in eval mode.
    """
    optimiser = torch.optim.SGD(model.requires_grad_().train().parameters(), lr, momentum=0.9, fused=True)
    on_device = torch.Generator(images.device).manual_seed(int(torch.randint(2**31, (), generator=rng)))
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
        rows = torch.randperm(len(labels), generator=on_device, device=images.device)[:batch]
        with torch.enable_grad(), fast_kernels(model, images.device):
            error = loss(model(augment(images[rows], crop, False, on_device)).float(), labels[rows])
        optimiser.zero_grad()
        error.backward()
        optimiser.step()
    return model.eval()
