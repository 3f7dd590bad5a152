"""Triggers that add a fixed pattern."""

from torch import Tensor, nn


class Additive(nn.Module):
    pattern: Tensor

    def __init__(self, pattern: Tensor) -> None:
        super().__init__()
        self.register_buffer("pattern", pattern)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.pattern
