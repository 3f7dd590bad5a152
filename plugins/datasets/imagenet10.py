"""Ten ImageNet classes."""

from collections.abc import Sequence
from pathlib import Path

from trojbench import InputError, Splits
from trojbench.toolkit.folders import class_order, folder_splits, picture_files, split_folders, subfolders
from trojbench_plugins.components.downloads import Published

CLASSES = 10


class ImageNet10(Published):
    """The first ten classes of an ImageNet folder at 112x112. The download is Imagenette, another ten."""

    citation = "Deng et al., ImageNet, CVPR 2009; Howard, Imagenette, 2019"
    title = "ImageNet-10"
    shape = (3, 112, 112)
    homes = r"imagenet(10|1k)?|imagenette\d*|ilsvrc(2012)?"
    expected_files = "ImageNet's train/ and val/ of class folders, or the unpacked imagenette2-160.tgz,"

    def fetch(self, data_dir: Path) -> None:
        from torchvision.datasets import Imagenette

        Imagenette(data_dir, size="160px", download=True)

    def original_files(self, folder: Path) -> Sequence[Path] | None:
        splits = split_folders(folder)
        if splits is None:
            return None
        names = class_order(child.name for child in subfolders(splits[0]))[:CLASSES]
        if len(names) < CLASSES:
            raise InputError(f"{splits[0]} has {len(names)} class folders, but imagenet10 needs ten.")
        return [split / name for split in splits for name in names]

    def read_original(self, files: Sequence[Path]) -> Splits:
        train, test = (
            {folder.name: picture_files(folder) for folder in part} for part in (files[:CLASSES], files[CLASSES:])
        )
        return folder_splits(train, test, self.shape)
