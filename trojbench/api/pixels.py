"""Images are floats in [0, 1], and are saved in 8 bits."""

from torch import Tensor


def _levels(images: Tensor) -> Tensor:
    return (images.detach().clamp(0, 1) * 255).round()


def to_bytes(images: Tensor) -> Tensor:
    return _levels(images).byte()


def rounded(images: Tensor) -> Tensor:
    """As they would be once saved and read again, but a NaN stays one."""
    return _levels(images) / 255


def to_floats(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 255
