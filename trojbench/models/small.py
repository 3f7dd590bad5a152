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
        halve(),
        nn.Conv2d(6, 16, 5, padding=padding),
        nn.ReLU(),
        halve(),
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
        convolution(in_chans, 16),
        convolution(16, 32),
        halve(),
        Residual(32),
        convolution(32, 64),
        halve(),
        convolution(64, 96),
        halve(),
        Residual(96),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(96, num_classes),
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(convolution(width, width), convolution(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def halve() -> nn.Module:
    # Rounding up keeps the last row and column, where triggers often sit.
    return nn.MaxPool2d(2, ceil_mode=True)
