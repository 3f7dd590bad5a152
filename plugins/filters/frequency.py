"""The frequency detector."""

import math

import torch
from PIL import Image, ImageDraw
from pydantic import Field
from scipy.fft import dct
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import pil_to_tensor

from trojbench import Suspect
from trojbench.api.pixels import rounded
from trojbench.toolkit.pixels import gradient_batch, outputs
from trojbench.toolkit.tuning import fine_tune
from trojbench_plugins.components.input_filters import PreparedFilter


class FrequencyDetector(PreparedFilter):
    """Trains a small network to tell the spectra of clean images from those of altered ones. It ignores the model."""

    title = "Frequency, a detector that reads an image's DCT"
    citation = "Zeng, Park, Mao and Jia, Rethinking the Backdoor Attacks' Triggers, ICCV 2021"

    epochs: int = Field(5, ge=1, le=10_000)
    """Number of passes over the clean images in training, each beside a newly altered copy."""
    lr: float = Field(0.003, gt=0, le=10)
    """Starting learning rate of the SGD optimiser that trains the detector."""
    log_spectrum: bool = False
    """Whether to read the logarithm of each DCT coefficient's size, which needs fewer images. The paper does not."""

    def prepare(self, suspect: Suspect) -> nn.Module:
        detector = Detector(suspect.images.shape[1:], self.log_spectrum).to(suspect.device)
        batch = min(16, gradient_batch(suspect.images))
        steps = self.epochs * math.ceil(len(suspect.images) / batch)
        pairs = Pairs(detector.network, suspect.images, suspect.rng)
        fine_tune(pairs, suspect.images, suspect.labels, suspect.rng, steps=steps, lr=self.lr, batch=batch, loss=_loss)
        detector.requires_grad_(False).zero_grad()
        return detector.eval()


class Spectrum(nn.Module):
    """The orthonormal two-dimensional DCT of each channel's 8-bit levels."""

    def __init__(self, height: int, width: int, log: bool) -> None:
        super().__init__()
        down, across = (torch.from_numpy(dct(torch.eye(side).numpy(), norm="ortho")) for side in (height, width))
        self.down, self.across, self.log = nn.Buffer(down.T), nn.Buffer(across), log

    def forward(self, images: Tensor) -> Tensor:
        # bf16 would lose the weak, high frequencies.
        with torch.autocast(images.device.type, enabled=False):
            coefficients = self.down @ (255 * images) @ self.across
        return coefficients.abs().log1p() if self.log else coefficients


class Detector(nn.Module):
    def __init__(self, shape: torch.Size, log: bool) -> None:
        super().__init__()
        channels, height, width = shape
        self.network = nn.Sequential(Spectrum(height, width, log))
        for filters, dropout in ((32, 0.2), (64, 0.3), (128, 0.4)):
            for inputs in (channels, filters):
                self.network.extend([nn.Conv2d(inputs, filters, 3, padding=1), nn.ELU(), nn.BatchNorm2d(filters)])
            self.network.extend([nn.MaxPool2d(2, ceil_mode=True), nn.Dropout(dropout)])
            channels, height, width = filters, math.ceil(height / 2), math.ceil(width / 2)
        self.network.extend([nn.Flatten(), nn.Linear(channels * height * width, 1), nn.Flatten(0)])

    def forward(self, images: Tensor) -> Tensor:
        """The log-odds that each image is altered."""
        return outputs(self.network, images)


class Pairs(nn.Module):
    """For training: a row of log-odds for the clean images, and a row for their altered copies."""

    def __init__(self, network: nn.Module, others: Tensor, rng: torch.Generator) -> None:
        super().__init__()
        self.network, self.others, self.rng = network, others.cpu(), rng

    def forward(self, images: Tensor) -> Tensor:
        altered = torch.stack([alter(image, self.others, self.rng) for image in images.cpu()])
        return self.network(torch.cat([images, altered.to(images.device)])).view(2, -1)


def _loss(odds: Tensor, _: Tensor) -> Tensor:
    return functional.softplus(torch.cat([odds[0], -odds[1]])).mean()


def alter(image: Tensor, others: Tensor, rng: torch.Generator) -> Tensor:
    """With one of five made-up triggers: a white or a random block near a corner, noise, a shadow or another image."""

    def draw(low: int, high: int) -> int:
        return int(torch.randint(low, high, (), generator=rng))

    (_, height, width), image = image.shape, image.clone()
    match draw(0, 5):
        case 0 | 1 as kind:
            block, margin = image, draw(0, 6)
            for axis, side in ((1, height), (2, width)):
                size = min(draw(2, 8), side)
                gap = min(margin, side - size)
                block = block.narrow(axis, gap if draw(0, 2) else side - size - gap, size)
            block[:] = torch.rand(block.shape, generator=rng) if kind else 1
        case 2:
            image += (25 + math.sqrt(draw(10, 71)) * torch.randn(image.shape, generator=rng)) / 255
        case 3:
            shadow = Image.new("L", (width, height))
            ImageDraw.Draw(shadow).polygon([(draw(0, width), draw(height // 2, height)) for _ in range(5)], 1)
            image *= 1 - pil_to_tensor(shadow) / 2
        case _:
            image += 0.3 * others[draw(0, len(others))]
    return rounded(image)
