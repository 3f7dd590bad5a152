"""How a model's input is scaled."""

import math
import re
from collections.abc import Sequence

from torch import Tensor, nn

from trojbench.api.errors import InputError

Channels = str | Sequence[float] | None
"""One number or three, or their text: `0.5`, `0.485,0.456,0.406`, `0,485; 0,456; 0,406`."""


class BgrMinMax(nn.Module):
    """Turns RGB into BGR, and stretches each image to span [0, 1]."""

    def forward(self, images: Tensor) -> Tensor:
        images = images.flip(1) - images.amin((1, 2, 3), keepdim=True)
        return images / images.amax((1, 2, 3), keepdim=True).clamp_min(1 / 255)


def parse_normalisation(mean: Channels, std: Channels) -> tuple[tuple[float, ...] | None, tuple[float, ...] | None]:
    if mean is None and std is None:
        return None, None
    if mean is None or std is None:
        raise InputError("Give both mean and std, or neither.")
    means, stds = _numbers("mean", mean), _numbers("std", std)
    if min(stds) <= 0:
        raise InputError(f"std must be above 0, not {std}.")
    if max(means) > 1:
        raise InputError(f"mean and std are for pixels in [0, 1], but mean is {mean}. Divide both by 255.")
    return means, stds


def _numbers(name: str, given: str | Sequence[float]) -> tuple[float, ...]:
    parts: Sequence[str | float] = given
    if isinstance(given, str):
        text = given.strip("[]() ")
        parts = re.split(r",?\s+|\s*[;|/]\s*", text)
        if "." in text or any(str(part).count(",") > 1 for part in parts):
            parts = re.split(r"[\s,;|/]+", text)
    try:
        numbers = tuple(float(str(part).replace(",", ".")) for part in parts)
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise InputError(f"{name} must be one number or three, as in 0.485,0.456,0.406, not {given!r}.")
    return numbers
