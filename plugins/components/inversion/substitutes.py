"""Model inversion: images of each class made from the model alone (Fredrikson, Jha and Ristenpart, CCS 2015)."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from trojbench import Suspect
from trojbench_plugins.components.inversion.descent import Goals, chunks, descend
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.progress import Progress, of_rows, unreported

KNOTS = 4
"""Along each side of the smooth random images that the descent starts from."""
LEARNING_RATE = 0.05


def with_substitutes(
    suspect: Suspect, network: Network, per_class: int, steps: int, progress: Progress = unreported
) -> Suspect:
    """The suspect with inverted images in place of its clean ones. Their labels are the model's own answers."""
    channels, *sides = suspect.images.shape[1:]
    goals = Goals.from_any(torch.arange(suspect.classes, device=suspect.device).repeat(per_class))

    def invert(rows: slice) -> Tensor:
        some = goals[rows]
        knots = torch.rand(len(some), channels, KNOTS, KNOTS, generator=suspect.rng)
        images = F.interpolate(knots, sides, mode="bilinear").to(suspect.device)

        def loss(_: Tensor) -> Tensor:
            return some.cross_entropy(network(images[:, None]))

        schedule = torch.arange(steps, device=suspect.device)
        descend(
            suspect,
            [images],
            loss,
            schedule,
            LEARNING_RATE,
            lambda: images.clamp_(0, 1),
            of_rows(progress, rows, len(goals)),
        )
        return images

    images = torch.cat([invert(rows) for rows in chunks(len(goals), 1, network, suspect)])
    return replace(suspect, images=images, labels=network.logits(images).argmax(1))
