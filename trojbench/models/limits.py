"""How large a model from elsewhere may be."""

from collections.abc import Sequence
from pathlib import Path

from trojbench.api.errors import InputError, UnsupportedError

LARGEST_FILE_BYTES = 8 * 2**30
MOST_CLASSES = 25_000
LARGEST_SIDE = 1024


def check_file(file: Path) -> None:
    if not file.is_file():
        raise InputError(f"The model file {file} does not exist.")
    if file.stat().st_size > LARGEST_FILE_BYTES:
        raise UnsupportedError(f"{file} is larger than the limit of {LARGEST_FILE_BYTES >> 30} GB.")


def check_classes(classes: int) -> None:
    if not 2 <= classes <= MOST_CLASSES:
        raise UnsupportedError(f"the model has {classes:,} classes; the limits are 2 and {MOST_CLASSES:,}.")


def check_shape(shape: Sequence[int]) -> None:
    channels, height, width = shape
    if channels not in (1, 3):
        raise UnsupportedError(f"images must be channels first, with 1 or 3 channels; these have {channels}.")
    if min(height, width) < 1 or max(height, width) > LARGEST_SIDE:
        raise UnsupportedError(f"the images are {height}x{width}; the limit is {LARGEST_SIDE} pixels a side.")
