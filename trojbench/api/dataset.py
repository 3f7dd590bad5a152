"""What a data set provides."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import ArrayLike

from trojbench.api.method import Method


class Images(Protocol):
    """A uint8 N x C x H x W array or tensor, or anything whose slices are: it is read one slice at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


@dataclass(frozen=True)
class Splits:
    """A labelled data set. The order of its images does not matter."""

    train_images: Images
    """The images to train on, as uint8 N x C x H x W."""
    train_labels: ArrayLike
    """The class of each training image, as an index into `class_names`."""
    test_images: Images
    """The held-out images, of the same type and size as the training images."""
    test_labels: ArrayLike
    """The class of each held-out image, as an index into `class_names`."""
    class_names: Sequence[str]
    """The name of each class, in the order of the model's outputs."""


class Dataset(Method):
    """A source of labelled images. It is decoded once and cached."""

    @abstractmethod
    def load(self, data_dir: Path) -> Splits:
        """Read the files in `data_dir`; raise `InputError` if they are not there."""

    def download(self, data_dir: Path) -> None:
        """Fetch the files into `data_dir`. Called before `load` when the user names no folder."""

    def sources(self, data_dir: Path) -> Sequence[Path]:
        """The files and folders that `load` reads. If they change, they are decoded again."""
        return [data_dir]
