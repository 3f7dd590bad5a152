"""Folders of pictures, as people keep them."""

import os
import statistics
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from trojbench.api.dataset import Dataset, Splits
from trojbench.api.errors import InputError
from trojbench.toolkit.pictures import SUFFIXES, Pictures, Shape, open_picture

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
LARGEST_DEFAULT_SIDE = 224
SURVEYED_FILES = 64


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def picture_files(folder: Path) -> list[Path]:
    """Every picture under a folder, sorted by name."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        paths = map(Path(parent).joinpath, sorted(name for name in files if not is_hidden(name)))
        found += [path for path in paths if path.suffix.lower() in SUFFIXES]
    return found


def subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder." if folder.exists() else f"The folder {folder} does not exist.")
    return sorted(child for child in folder.iterdir() if child.is_dir() and not is_hidden(child.name))


def class_order(names: Iterable[str]) -> list[str]:
    """Numbers in numeric order, other names as torchvision sorts them."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def class_files(folder: Path) -> dict[str, list[Path]]:
    """The pictures of each class folder that has any, in class order."""
    found = {unicodedata.normalize("NFC", child.name): picture_files(child) for child in subfolders(folder)}
    names = class_order(name for name, files in found.items() if files)
    if not names:
        raise InputError(f"{folder} must hold one folder of images for each class, such as {folder / '0' / 'a.png'}.")
    return {name: found[name] for name in names}


def split_folders(folder: Path) -> tuple[Path, Path] | None:
    """The training and test folders, if both are there. A test folder without class folders is passed over."""
    children = {child.name.lower(): child for child in subfolders(folder)}
    train = [children[name] for name in TRAIN_NAMES if name in children]
    test = [children[name] for name in TEST_NAMES if name in children and subfolders(children[name])]
    return (train[0], test[0]) if train and test else None


def labelled(files: Mapping[str, Sequence[Path]], names: Sequence[str]) -> tuple[list[Path], list[int]]:
    """The files of the named classes, with each one's index in `names`."""
    pairs = [(file, label) for label, name in enumerate(names) for file in files.get(name, ())]
    return [file for file, _ in pairs], [label for _, label in pairs]


def folder_splits(
    train: Mapping[str, Sequence[Path]], test: Mapping[str, Sequence[Path]], shape: Shape, crop: float | None = 1.0
) -> Splits:
    """Both splits under the training split's class map."""
    if strangers := [name for name in test if name not in train]:
        raise InputError(f"The test class {strangers[0]!r} ({test[strangers[0]][0].parent}) has no training images.")
    names = list(train)
    (train_files, train_labels), (test_files, test_labels) = labelled(train, names), labelled(test, names)
    return Splits(
        Pictures(train_files, shape, crop), train_labels, Pictures(test_files, shape, crop), test_labels, names
    )


def natural_shape(files: Sequence[Path], largest_side: int = LARGEST_DEFAULT_SIDE) -> Shape:
    """The shape that the pictures share, or else a square of their median short side, up to `largest_side`."""
    channels, sizes = 1, []
    for file in evenly_spaced(files, SURVEYED_FILES):
        picture = open_picture(file, (3, largest_side, largest_side))
        sizes.append((picture.height, picture.width))
        channels = max(channels, len(picture.getbands()))
    side = min(largest_side, statistics.median_high(map(min, sizes)))
    if len(set(sizes)) == 1 and min(sizes[0]) == side:
        return channels, *sizes[0]
    return channels, side, side


def read_folder(folder: Path, shape: Shape, limit: int | None = None) -> Tensor:
    """The pictures under a folder (at most `limit`, evenly spaced), as uint8 N x C x H x W."""
    subfolders(folder)
    files = picture_files(folder)
    if not files:
        raise InputError(f"There are no images in {folder}.")
    return torch.from_numpy(Pictures(evenly_spaced(files, limit or len(files)), shape)[:])


def evenly_spaced(files: Sequence[Path], limit: int) -> list[Path]:
    count = min(limit, len(files))
    return [files[index * len(files) // count] for index in range(count)]


class ImageFolder(Dataset):
    """A folder with train/ and test/ (or val/), each holding one folder of images for each class."""

    size: int | None = Field(None, ge=4, le=1024)
    """Scale and centre-crop to this square. By default the images' own size, up to 224."""
    channels: Literal[1, 3] | None = None
    """By default 1 if the images are grey, else 3."""

    def sources(self, data_dir: Path) -> tuple[Path, Path]:
        folders = split_folders(data_dir)
        if folders is None:
            raise InputError(f"{data_dir} must hold train/ and test/ (or val/), each with one folder for each class.")
        return folders

    def load(self, data_dir: Path) -> Splits:
        train, test = map(class_files, self.sources(data_dir))
        channels, height, width = natural_shape(labelled(train, list(train))[0])
        return folder_splits(train, test, (self.channels or channels, self.size or height, self.size or width))
