from pathlib import Path

import numpy as np

from trojbench import Dataset, Splits


class Stripes(Dataset):
    """Its file is not kept, so these images can come only from the cache."""

    def load(self, data_dir: Path) -> Splits:
        images = np.load(data_dir / "images.npy")
        labels = np.arange(len(images)) % 4
        return Splits(images[:120], labels[:120], images[120:], labels[120:], list("abcd"))
