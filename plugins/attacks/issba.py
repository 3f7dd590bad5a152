import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Attack, Lab, Task
from trojbench_plugins.components.triggers.descent import minimise
from trojbench_plugins.components.triggers.generators import UNet, convolution, draw_for_gradients

CODE_SIDE = 16
"""The message enters the encoder as a square map of this side, scaled to the image."""


class Steganography(nn.Module):
    """Hides one message in any image. The decoder reads it back."""

    message: Tensor

    def __init__(self, channels: int, width: int, message: Tensor) -> None:
        super().__init__()
        self.register_buffer("message", message)
        self.spread = nn.Sequential(
            nn.Linear(len(message), channels * CODE_SIDE**2), nn.Unflatten(1, (channels, CODE_SIDE, CODE_SIDE))
        )
        self.encoder = UNet(2 * channels, channels, width)
        self.decoder = nn.Sequential(
            convolution(channels, width, 2),
            convolution(width, 2 * width, 2),
            nn.AdaptiveAvgPool2d(CODE_SIDE // 2),
            nn.Flatten(),
            nn.Linear(2 * width * (CODE_SIDE // 2) ** 2, len(message)),
        )

    def hide(self, images: Tensor, messages: Tensor) -> Tensor:
        code = functional.interpolate(self.spread(2 * messages - 1), images.shape[2:])
        return images + self.encoder(torch.cat([images, code], 1))

    def read(self, images: Tensor) -> Tensor:
        """A logit for each bit."""
        return self.decoder(2 * images - 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.hide(images, self.message.expand(len(images), -1))


class Issba(Attack):
    """Hides a fixed message in each image with a steganographic encoder, so that every image has its own trigger."""

    title = "ISSBA, the invisible sample-specific backdoor attack"
    citation = "Li, Li, Wu, Li, He and Lyu, Invisible Backdoor Attack with Sample-Specific Triggers, ICCV 2021"
    published = {"rate": 0.1}

    bits: int = Field(32, ge=1, le=1024)
    """Length of the hidden message, in bits."""
    weight: float = Field(100, gt=0)
    """Weight of the mean squared change to the image, beside 1 for the decoder's loss. More makes a fainter trigger."""
    noise: float = Field(0.1, ge=0)
    """Standard deviation of the noise through which the decoder must read. More makes a stronger trigger."""
    width: int = Field(16, ge=2, le=256, multiple_of=2)
    """Number of channels in the first layer of the encoder and of the decoder."""
    steps: int = Field(400, ge=0, le=1_000_000)
    """Number of training steps of the encoder and the decoder."""
    batch: int = Field(16, ge=1)
    """Number of images in each training step of the encoder and the decoder."""
    lr: float = Field(0.003, gt=0)
    """Learning rate of the Adam optimiser on the encoder and the decoder."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        return Steganography(task.shape[0], self.width, torch.randint(2, (self.bits,), generator=rng).float())

    def search(self, lab: Lab) -> None:
        codec = lab.trigger
        assert isinstance(codec, Steganography)
        # The weight starts at 0, or the encoder would fall silent before the decoder has learnt to read.
        weights = iter((self.weight * torch.linspace(-0.5, 1.5, self.steps).clamp(0, 1)).tolist())

        def loss() -> Tensor:
            images, _ = draw_for_gradients(lab, self.batch)
            messages = torch.randint(2, (len(images), self.bits), generator=lab.rng).float().to(lab.device)
            hidden = codec.hide(images, messages)
            noise = self.noise * torch.randn(images.shape, generator=lab.rng).to(lab.device)
            logits = codec.read(lab.stamp_with(lambda _: hidden, images) + noise)
            misread = functional.binary_cross_entropy_with_logits(logits, messages)
            return misread + next(weights) * functional.mse_loss(hidden, images)

        minimise(loss, codec, self.steps, self.lr)
