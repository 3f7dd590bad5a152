"""A linear twin of a suspect: it shares the weaknesses that clean images explain, but no backdoor."""

import torch
from torch import Tensor

RIDGE = 3.0
"""In units of an image's mean squared distance from the mean image."""


class LinearTwin:
    """Ridge regression from rows of pixels to the suspect's logits.

    It learns from clean images, which never set off a backdoor.
    """

    def __init__(self, pixels: Tensor, logits: Tensor) -> None:
        self.mean_pixels, self.mean_logits = pixels.mean(0), logits.mean(0)
        pixels = pixels - self.mean_pixels
        gram = pixels @ pixels.T
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-6)
        self.weights = pixels.T @ torch.linalg.solve_ex(gram, logits - self.mean_logits).result

    def __call__(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean_pixels) @ self.weights + self.mean_logits
