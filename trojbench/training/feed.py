"""Training batches: gathered, poisoned and augmented on the device, with fixed shapes."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojbench.api.attack import Attack, Batch, Lab, can_be_poisoned
from trojbench.pixels import gradient_batch, to_bytes
from trojbench.training.adversarial import evaluating

POISON_CHUNK = 256


class Feed:
    """Clean uint8 images. They stay where they are, which may be on disk."""

    capturable = True
    """Whether `batch` can replay as a CUDA graph."""

    def __init__(self, images: Tensor, labels: Tensor, device: torch.device) -> None:
        self.images = images
        self.labels = labels.to(device)
        self.device = device
        self.pool = torch.arange(len(labels), device=device)
        """The indices that an epoch draws from."""

    def batch(self, indices: Tensor, rng: torch.Generator) -> Batch:
        return Batch(_gather(self.images, indices), self.labels[indices], torch.zeros_like(indices, dtype=torch.bool))


class PoisonedData(Feed):
    """Poisoned copies follow the clean images, and replace their originals if they keep their labels."""

    def __init__(self, attack: Attack, lab: Lab, scratch: Path) -> None:
        super().__init__(lab.images, lab.labels, lab.device)
        self.copies = _poisoned_copies(attack, lab, scratch).to(lab.images.device)
        self.copy_labels = _poisoned_labels(attack, lab, lab.labels[lab.chosen]).to(self.device)
        drawn = torch.ones(len(self.labels) + len(self.copies), dtype=torch.bool)
        drawn[lab.chosen] = not attack.keeps_labels
        self.pool = drawn.nonzero().flatten().to(self.device)

    def batch(self, indices: Tensor, rng: torch.Generator) -> Batch:
        size = len(self.labels)
        clean = super().batch(indices.clamp(max=size - 1), rng)
        copies = (indices - size).clamp(min=0)
        return _mix(clean, indices >= size, _gather(self.copies, copies), self.copy_labels[copies])


class PoisonedBatches(Feed):
    """Poisons images at random, with the trigger as it is at that step."""

    def __init__(self, attack: Attack, lab: Lab) -> None:
        super().__init__(lab.images, lab.labels, lab.device)
        self.attack, self.lab = attack, lab
        self.chance = len(lab.chosen) / int(can_be_poisoned(attack, lab.task, lab.labels).sum())
        self.capturable = not has_own_poison(attack)

    @torch.no_grad()
    def batch(self, indices: Tensor, rng: torch.Generator) -> Batch:
        clean = super().batch(indices, rng)
        drawn = torch.rand(len(indices), generator=rng, device=self.device) < self.chance
        drawn &= can_be_poisoned(self.attack, self.lab.task, clean.labels)
        return _mix(clean, drawn, self._poison(clean, drawn), _poisoned_labels(self.attack, self.lab, clean.labels))

    def _poison(self, clean: Batch, drawn: Tensor) -> Tensor:
        if self.capturable:  # Stamping every image keeps the shapes fixed.
            return self.lab.stamp(clean.images)
        images = clean.images.clone()
        if drawn.any():
            with evaluating(self.lab.victim):
                images[drawn] = to_bytes(self.attack.poison(self.lab, images[drawn], clean.labels[drawn])) / 255
        return images


def has_own_poison(attack: Attack) -> bool:
    return type(attack).poison is not Attack.poison


def _poisoned_labels(attack: Attack, lab: Lab, labels: Tensor) -> Tensor:
    return labels if attack.keeps_labels else lab.task.relabel(labels)


@torch.no_grad()
def _poisoned_copies(attack: Attack, lab: Lab, scratch: Path) -> Tensor:
    """Mapped from a file, since they grow with the data set."""
    scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as file:
        for indices in lab.chosen.split(min(POISON_CHUNK, gradient_batch(lab.images))):
            copies = to_bytes(attack.poison(lab, *lab.take(indices))).expand(len(indices), *lab.task.shape)
            file.write(copies.cpu().numpy().tobytes())
        return torch.from_numpy(np.memmap(file, np.uint8, shape=(len(lab.chosen), *lab.task.shape)))


def _gather(images: Tensor, indices: Tensor) -> Tensor:
    return images.index_select(0, indices.to(images.device)).to(indices.device) / 255


def _mix(clean: Batch, poisoned: Tensor, images: Tensor, labels: Tensor) -> Batch:
    mixed = torch.where(poisoned.view(-1, 1, 1, 1), images, clean.images)
    return Batch(mixed, torch.where(poisoned, labels, clean.labels), poisoned)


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
