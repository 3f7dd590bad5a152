"""Learnable data of any size, so that no benchmark needs a download or was tuned to its input."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from trojbench import Dataset, Splits

NAME = f"{Path(__file__).resolve()}:Blobs"


class Blobs(Dataset):
    """Each class is a smooth random picture under noise."""

    classes: int = 10
    channels: int = 3
    side: int = 32
    train: int = 4000
    test_per_class: int = 50

    def load(self, data_dir: Path) -> Splits:
        rng = torch.Generator().manual_seed(0)
        motifs = torch.rand(self.classes, self.channels, 6, 6, generator=rng)
        train, test = (torch.arange(count) % self.classes for count in (self.train, self.test_per_class * self.classes))
        names = [str(label) for label in range(self.classes)]
        return Splits(_Drawn(motifs, train, self.side, rng), train, _Drawn(motifs, test, self.side, rng), test, names)


class _Drawn:
    def __init__(self, motifs: Tensor, labels: Tensor, side: int, rng: torch.Generator) -> None:
        self.motifs, self.labels, self.side, self.rng = motifs, labels, side, rng

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> Tensor:
        motifs = self.motifs[self.labels[rows]]
        noisy = torch.lerp(motifs, torch.rand(motifs.shape, generator=self.rng), 0.5)
        return (functional.interpolate(noisy, self.side, mode="bilinear") * 255).byte()
