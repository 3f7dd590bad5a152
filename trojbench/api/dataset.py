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
    train_labels: ArrayLike
    """Indices into `class_names`."""
    test_images: Images
    test_labels: ArrayLike
    class_names: Sequence[str]


class Dataset(Method):
    """A source of labelled images. It is decoded once and cached."""

    @abstractmethod
    def load(self, data_dir: Path) -> Splits:
        """Read the files in `data_dir`; raise `InputError` if they are not there."""

    def download(self, data_dir: Path) -> None:
        """Fetch the files into `data_dir`. Called before `load` when the user names no folder."""

    def sources(self, data_dir: Path) -> Sequence[Path]:
        """The files and folders that `load` reads. A change in them renews the cache."""
        return [data_dir]
