from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from trojbench import Dataset, Splits


class Digits(Dataset):
    """The 1,797 handwritten digits that come with scikit-learn, enlarged to 16x16."""

    title = "Digits"
    citation = "Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI 1998"

    def sources(self, data_dir: Path) -> list[Path]:
        return []  # It reads nothing from data_dir.

    def load(self, data_dir: Path) -> Splits:
        digits = load_digits()
        images = (digits.images * 255 / 16).astype(np.uint8).repeat(2, 1).repeat(2, 2)[:, None]
        labels = digits.target
        return Splits(images[:1200], labels[:1200], images[1200:], labels[1200:], list("0123456789"))
