"""A data set and a network that train in a moment, for tests."""

from pathlib import Path

import torch
from torch import Tensor, nn

from trojbench.api.dataset import Dataset, Splits
from trojbench.toolkit.seeds import generator

CLASSES = 4


class Bars(Dataset):
    """Noise with one bright row for each class: learnt in a few steps."""

    channels: int = 1
    height: int = 16
    width: int = 16

    def draw(self, count: int, seed: int) -> tuple[Tensor, Tensor]:
        labels = torch.arange(count) % CLASSES
        images = torch.randint(64, (count, self.channels, self.height, self.width), generator=generator(seed))
        images[torch.arange(count), :, self.height // 2 - 2 + labels] += 160
        return images.byte(), labels

    def load(self, data_dir: Path) -> Splits:
        return Splits(*self.draw(160, 0), *self.draw(120, 1), [str(label) for label in range(CLASSES)])


def tiny_network(num_classes: int, in_chans: int) -> nn.Module:
    features = [nn.Conv2d(in_chans, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveMaxPool2d((6, 2))]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 24), nn.ReLU(), nn.Linear(24, num_classes))
