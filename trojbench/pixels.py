"""Images as 8-bit pixels, and in batches of bounded size."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

PIXELS_AT_ONCE = {"cpu": 2**17, "cuda": 2**19}
EFFICIENT_BATCH = 8
GRADIENT_PIXELS = 2**20
"""A pass with gradients through ResNet18 holds about 1 GB for this many."""


def _levels(images: Tensor) -> Tensor:
    return (images.detach().clamp(0, 1) * 255).round()


def to_bytes(images: Tensor) -> Tensor:
    return _levels(images).byte()


def rounded(images: Tensor) -> Tensor:
    """As they would be once saved and read again, but a NaN stays one."""
    return _levels(images) / 255


def gradient_batch(images: Tensor) -> int:
    """How many such images to differentiate at once, where the work can be split."""
    return max(1, GRADIENT_PIXELS // images.shape[2:].numel())


def batches(images: Tensor, device: torch.device, rows: Tensor | None = None) -> Iterator[Tensor]:
    """Float batches on the device, from uint8 or float images that may lie on disk."""
    fitting = PIXELS_AT_ONCE.get(device.type, PIXELS_AT_ONCE["cpu"]) // images.shape[2:].numel()
    size = max(fitting, min(EFFICIENT_BATCH, gradient_batch(images)))
    for indices in (torch.arange(len(images)) if rows is None else rows).split(size):
        batch = images[indices].to(device)
        yield batch if batch.is_floating_point() else batch / 255


@torch.no_grad()
def outputs(
    model: Callable[[Tensor], Tensor], images: Tensor, device: torch.device, rows: Tensor | None = None
) -> Tensor:
    """On the CPU, in bounded memory."""
    # Filled in place: small results that pile up between large freed blocks fragment the heap by gigabytes.
    results, done = torch.empty(0), 0
    for batch in batches(images, device, rows):
        part = model(batch)
        if not done:
            results = torch.empty(len(images if rows is None else rows), *part.shape[1:], device=part.device)
        results[done : done + len(part)] = part
        done += len(part)
    return results.cpu()
