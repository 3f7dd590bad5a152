"""Reading picture files of any size and colour mode, and writing PNG."""

import io
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from trojbench.api.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_FORMATS = ("png", "pdf", "svg")
Shape = tuple[int, int, int]

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
# Not every format of Pillow's: some of them start other programs.
FORMATS = ("PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF")
THREADED_PIXELS = 64 * 64


@dataclass(frozen=True)
class Pictures:
    """Picture files as a uint8 N x C x H x W array that is decoded slice by slice."""

    files: Sequence[Path]
    shape: Shape
    crop: float | None = 1.0
    """The share of the largest central window that is kept. None stretches the whole picture instead."""

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: slice) -> np.ndarray:
        files = self.files[rows]
        images = np.empty((len(files), *self.shape), np.uint8)
        # Threads only pay where Pillow, which releases the interpreter's lock, has real work to do.
        threaded = math.prod(self.shape[1:]) > THREADED_PIXELS
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            for index, image in enumerate(pool.map(self._decode, files) if threaded else map(self._decode, files)):
                images[index] = image
        return images

    def _decode(self, file: Path) -> np.ndarray:
        channels, height, width = self.shape
        picture = open_picture(file, self.shape).convert("L" if channels == 1 else "RGB")
        if picture.size != (width, height):
            if self.crop is None:
                picture = picture.resize((width, height), Image.Resampling.BILINEAR)
            else:
                picture = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC, bleed=(1 - self.crop) / 2)
        return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def open_picture(file: Path, wanted: Shape) -> Image.Image:
    """Decode to upright 8-bit grey or RGB. A JPEG far larger than `wanted` is decoded at a fraction of its size."""
    try:
        with Image.open(file, formats=FORMATS) as opened:
            opened.draft(None, (2 * max(wanted[1:]),) * 2)
            opened.load()
            ImageOps.exif_transpose(opened, in_place=True)
            return _eight_bits(opened)
    except Exception as error:  # Pillow's decoders raise many types.
        raise InputError(f"Cannot read the image {file}: {error}") from None


def _eight_bits(picture: Image.Image) -> Image.Image:
    if picture.mode in ("L", "RGB"):
        return picture
    if picture.mode.startswith("I") or picture.mode == "F":
        white = 1 if picture.mode == "F" else 65535
        return Image.fromarray((np.asarray(picture) / white * 255).round().clip(0, 255).astype(np.uint8))
    if picture.mode in ("P", "PA"):
        picture = picture.convert("RGBA")
    return picture.convert("L" if picture.mode in ("1", "LA") else "RGB")


def png(image: Tensor) -> bytes:
    """One C x H x W image, as uint8."""
    buffer = io.BytesIO()
    Image.fromarray(image.cpu().permute(1, 2, 0).squeeze(2).contiguous().numpy()).save(buffer, "PNG")
    return buffer.getvalue()


def figure_files(figure: Figure) -> dict[str, bytes]:
    """By the suffix of each format."""
    from matplotlib import rc_context

    files = {}
    # Publishers refuse the Type 3 fonts that are matplotlib's default.
    with rc_context({"pdf.fonttype": 42}):
        figure.draw_without_rendering()
        bounds = figure.get_tightbbox().padded(0.08)
        for suffix in FIGURE_FORMATS:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, dpi=130, bbox_inches=bounds)
            files[suffix] = buffer.getvalue()
    return files
