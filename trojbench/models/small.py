"""Two small networks that train in seconds or minutes on a CPU."""

import math

from torch import Tensor, nn


def lenet5(num_classes: int, in_chans: int, img_size: tuple[int, int]) -> nn.Module:
    """LeCun et al.'s network with ReLU and max pooling. Its first dense layer grows with the image."""
    padding = 0 if min(img_size) >= 16 else 2
    sides = [math.ceil((math.ceil(side / 2) + 2 * padding - 4) / 2) for side in img_size]
    return nn.Sequential(
        nn.Conv2d(in_chans, 6, 5, padding=2),
        nn.ReLU(),
        _halve(),
        nn.Conv2d(6, 16, 5, padding=padding),
        nn.ReLU(),
        _halve(),
        nn.Flatten(),
        nn.Linear(16 * math.prod(sides), 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, num_classes),
    )


def resnet9(num_classes: int, in_chans: int) -> nn.Module:
    """Eight convolutions, two pairs of them residual, and a linear head: 0.26 million weights."""
    return nn.Sequential(
        _convolution(in_chans, 16),
        _convolution(16, 32),
        _halve(),
        Residual(32),
        _convolution(32, 64),
        _halve(),
        _convolution(64, 96),
        _halve(),
        Residual(96),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(96, num_classes),
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_convolution(width, width), _convolution(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _halve() -> nn.Module:
    # Rounding up keeps the last row and column, where triggers often sit.
    return nn.MaxPool2d(2, ceil_mode=True)
