"""Choosing which filters or channels to prune."""

from collections.abc import Sequence

import torch
from torch import Tensor


def survivors(merits: Sequence[Tensor], ratio: float, by_layer: bool = True) -> list[Tensor]:
    """Which units are left once the weakest `ratio` of each layer, or of all layers together, is gone."""

    def keep(merit: Tensor) -> Tensor:
        return merit.argsort(stable=True).argsort() >= int(ratio * len(merit) + 1e-9)

    if by_layer:
        return [keep(merit) for merit in merits]
    return list(keep(torch.cat(list(merits))).split([len(merit) for merit in merits]))
