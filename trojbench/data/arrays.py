"""Writes a data set as two arrays, in an order that its content alone decides."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from trojbench.api.dataset import Images, Splits
from trojbench.api.errors import InputError
from trojbench.toolkit.labels import rank_in_class

CHUNK_BYTES = 2**24
PROBE_PER_CLASS, PROBE_SHARE = 50, 0.2
SPARE_PER_CLASS, SPARE_SHARE = 20, 0.1


def write_arrays(splits: Splits, folder: Path) -> dict[str, Any]:
    """Write images.npy and labels.npy, one split after another, and describe them.

    Images are sorted by their hash. That shuffles them, and the same pictures in another layout give the same files.
    """
    classes = len(splits.class_names)
    if classes < 2:
        raise InputError(f"A data set needs at least two classes; this one has {classes}.")
    train_labels = _checked_labels(splits.train_labels, splits.train_images, classes, "training")
    test_labels = _checked_labels(splits.test_labels, splits.test_images, classes, "test")
    labels = np.concatenate([train_labels, test_labels])
    shape = np.asarray(splits.train_images[:1]).shape[1:]

    hashes: list[bytes] = []
    histograms = np.zeros((shape[0] if shape else 0, 256), np.int64)
    unsorted = folder / "unsorted"
    with unsorted.open("w+b") as scratch:
        for images, training in ((splits.train_images, True), (splits.test_images, False)):
            for chunk in _chunks(images, shape):
                scratch.write(chunk.data)
                hashes += [hashlib.sha256(image).digest() for image in chunk]
                if training:
                    histograms += [np.bincount(plane.ravel(), minlength=256) for plane in chunk.swapaxes(0, 1)]
        order = np.lexsort((labels, np.array(hashes)))
        held_out = order[order >= len(train_labels)]
        rows = {"train": order[order < len(train_labels)], **_divide(held_out, labels[held_out])}
        order = np.concatenate(list(rows.values()))
        _copy_rows(scratch, order, shape, folder / "images.npy")
    unsorted.unlink()
    np.save(folder / "labels.npy", labels[order])

    sizes = {name: len(part) for name, part in rows.items()}
    digest = hashlib.sha256(f"{shape} {classes} {sizes}".encode())
    digest.update(labels[order].astype("<i8").tobytes())
    digest.update(np.array(hashes)[order].tobytes())
    return {"digest": digest.hexdigest()[:16], "shape": shape, "sizes": sizes, **_moments(histograms)}


def _checked_labels(given: ArrayLike, images: Images, classes: int, split: str) -> np.ndarray:
    labels = np.asarray(given)
    if len(images) == 0:
        raise InputError(f"The {split} split has no images.")
    if labels.shape != (len(images),):
        raise InputError(f"The {split} split has {len(images)} images but labels of shape {labels.shape}.")
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= classes:
        raise InputError(f"The {split} labels must be integers from 0 to {classes - 1}, one for each class name.")
    return labels.astype(np.int64)


def _chunks(images: Images, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    step = max(1, CHUNK_BYTES // max(1, math.prod(shape)))
    for start in range(0, len(images), step):
        chunk = np.ascontiguousarray(np.asarray(images[start : start + step]))
        if chunk.dtype != np.uint8 or chunk.ndim != 4 or chunk.shape[1:] != shape or shape[0] not in (1, 3):
            raise InputError(
                "A data set's images must be uint8, N x C x H x W with 1 or 3 channels, and of one size in both "
                f"splits; got {chunk.dtype} of shape {chunk.shape}."
            )
        yield chunk


def _divide(rows: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Share out each class of the held-out images. Probe and spare images take the classes in turn."""
    count = np.bincount(labels)[labels]
    rank = rank_in_class(labels)
    probe_end = np.clip((count * PROBE_SHARE).astype(int), count > 1, PROBE_PER_CLASS)
    spare_end = probe_end + np.clip((count * SPARE_SHARE).astype(int), count > 2, SPARE_PER_CLASS)
    if not probe_end.any():
        raise InputError("The test split needs at least two images of some class: detectors get a share of them.")

    def in_turn(chosen: np.ndarray) -> np.ndarray:
        return rows[chosen][np.lexsort((labels[chosen], rank_in_class(labels[chosen])))]

    # Each class is spread evenly, so that every prefix is a stratified sample. RandomState's stream never changes.
    place = (rank - spare_end + np.random.RandomState(0).random_sample(len(rows))) / (count - spare_end)
    tested = rank >= spare_end
    return {
        "test": rows[tested][np.argsort(place[tested])],
        "probe": in_turn(rank < probe_end),
        "spare": in_turn((rank >= probe_end) & (rank < spare_end)),
    }


def _copy_rows(source: BinaryIO, order: np.ndarray, shape: tuple[int, ...], path: Path) -> None:
    # Plain writes: on a full disk they raise an error, where a memory map would kill the process.
    size = math.prod(shape)
    with path.open("wb") as target:
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(order), *shape)}
        np.lib.format.write_array_header_1_0(target, header)
        for row in order.tolist():
            source.seek(row * size)
            target.write(source.read(size))


def _moments(histograms: np.ndarray) -> dict[str, list[float]]:
    levels = np.arange(256) / 255
    shares = histograms / histograms.sum(1, keepdims=True)
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    # A constant channel must not be divided by zero.
    return {"mean": mean.round(6).tolist(), "std": std.clip(1 / 255).round(6).tolist()}
