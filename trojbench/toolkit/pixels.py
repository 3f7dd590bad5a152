"""Images in batches of bounded size."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from trojbench.api.pixels import to_floats

PIXELS_AT_ONCE = {"cpu": 2**17, "cuda": 2**19}
EFFICIENT_BATCH = 8
GRADIENT_PIXELS = 2**20
"""A pass with gradients through ResNet18 holds about 1 GB for this many."""


def gradient_batch(images: Tensor) -> int:
    """How many such images to differentiate at once, where the work can be split."""
    return max(1, GRADIENT_PIXELS // images.shape[2:].numel())


def batches(images: Tensor, device: torch.device, rows: Tensor | None = None) -> Iterator[Tensor]:
    """Float batches on the device, from uint8 or float images that may lie on disk."""
    fitting = PIXELS_AT_ONCE.get(device.type, PIXELS_AT_ONCE["cpu"]) // images.shape[2:].numel()
    size = max(fitting, min(EFFICIENT_BATCH, gradient_batch(images)))
    for indices in (torch.arange(len(images)) if rows is None else rows).split(size):
        yield to_floats(images[indices].to(device))


@torch.no_grad()
def outputs(
    model: Callable[[Tensor], Tensor], images: Tensor, device: torch.device | None = None, rows: Tensor | None = None
) -> Tensor:
    """Computed on `device` in bounded memory, and returned to where the images are."""
    # Filled in place: small results that pile up between large freed blocks fragment the heap by gigabytes.
    results, done = torch.empty(0), 0
    for batch in batches(images, device or images.device, rows):
        part = model(batch)
        if not done:
            results = torch.empty(len(images if rows is None else rows), *part.shape[1:], device=part.device)
        results[done : done + len(part)] = part
        done += len(part)
    return results.to(images.device)


def augment(images: Tensor, crop: int, flip: bool, rng: torch.Generator) -> Tensor:
    """Shift and mirror each image at random, in one gather."""
    if not crop and not flip:
        return images
    count, _, height, width = images.shape
    device = images.device
    shifts = torch.randint(2 * crop + 1, (2, count, 1), generator=rng, device=device)
    rows = shifts[0] + torch.arange(height, device=device)
    columns = shifts[1] + torch.arange(width, device=device)
    if flip:
        columns = torch.where(torch.rand(count, 1, generator=rng, device=device) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [crop] * 4).permute(0, 2, 3, 1)
    each = torch.arange(count, device=device).view(-1, 1, 1)
    return padded[each, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
