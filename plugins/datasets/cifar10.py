"""CIFAR-10."""

from collections.abc import Sequence
from pathlib import Path

from trojbench import InputError, Splits
from trojbench_plugins.components.downloads import Published

BATCHES = "cifar-10-batches-py"


class Cifar10(Published):
    """60,000 photographs of ten kinds of animal and vehicle, 32x32."""

    citation = "Krizhevsky, Learning multiple layers of features from tiny images, 2009"
    title = "CIFAR-10"
    shape = (3, 32, 32)
    class_names = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
    homes = "cifar(10)?(python|dataset)?"
    expected_files = f"{BATCHES}/ (unpacked from cifar-10-python.tar.gz)"

    def fetch(self, data_dir: Path) -> None:
        from torchvision.datasets import CIFAR10

        CIFAR10(data_dir, download=True)

    def original_files(self, folder: Path) -> Sequence[Path] | None:
        batches = folder.absolute() if folder.absolute().name == BATCHES else folder / BATCHES
        return [batches] if batches.is_dir() else None

    def read_original(self, files: Sequence[Path]) -> Splits:
        from torchvision.datasets import CIFAR10

        # The batches are pickles. torchvision opens them only if they have the published checksums.
        try:
            train, test = CIFAR10(files[0].parent, train=True), CIFAR10(files[0].parent, train=False)
        except RuntimeError:
            raise InputError(f"{files[0]} is incomplete or damaged. Unpack cifar-10-python.tar.gz again.") from None
        train_images, test_images = (split.data.transpose(0, 3, 1, 2) for split in (train, test))
        return Splits(train_images, train.targets, test_images, test.targets, self.class_names)
