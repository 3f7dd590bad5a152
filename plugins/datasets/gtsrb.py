"""The German Traffic Sign Recognition Benchmark."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from trojbench import Splits
from trojbench.toolkit.folders import class_files, folder_splits
from trojbench.toolkit.tables import read_table
from trojbench_plugins.components.downloads import Published

TRAINING_FOLDERS = ("Training", "Final_Training/Images")
TEST_FOLDER = "Final_Test/Images"
TEST_LABELS = "GT-final_test.csv"


class Gtsrb(Published):
    """43 kinds of traffic sign, scaled to 32x32. The download has 26,640 training images; Final_Training 39,209."""

    citation = "Stallkamp, Schlipsing, Salmen and Igel, Man vs. computer, Neural Networks 2012"
    title = "GTSRB"
    shape = (3, 32, 32)
    class_names = tuple(str(number) for number in range(43))
    homes = "gtsrb"
    expected_files = f"GTSRB/Training/ (or GTSRB/Final_Training/), GTSRB/Final_Test/ and {TEST_LABELS}"
    resized = True
    crop = None

    def fetch(self, data_dir: Path) -> None:
        from torchvision.datasets import GTSRB

        for split in ("train", "test"):
            GTSRB(data_dir, split, download=True)

    def original_files(self, folder: Path) -> Sequence[Path] | None:
        test = folder / TEST_FOLDER
        training = [folder / name for name in TRAINING_FOLDERS if (folder / name).is_dir()]
        places = (test, test.parent, folder, folder.absolute().parent)
        labels = [place / TEST_LABELS for place in places if (place / TEST_LABELS).is_file()]
        return [training[0], test, labels[0]] if training and labels and test.is_dir() else None

    def read_original(self, files: Sequence[Path]) -> Splits:
        training, test_folder, labels = files
        train = {name.lstrip("0") or "0": pictures for name, pictures in class_files(training).items()}
        test = defaultdict(list)
        for row in read_table(labels, ("filename", "classid")):
            test[str(row.index("classid"))].append(test_folder / row["filename"])
        return folder_splits(train, test, self.shape, self.crop)
