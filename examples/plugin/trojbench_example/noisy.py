import torch
from pydantic import Field
from torch import Tensor

from trojbench import InputFilter, Suspect


class Noisy(InputFilter):
    """Suspects an image whose answer survives strong noise."""

    title = "Noisy"

    noise: float = Field(0.5, gt=0)
    """Standard deviation of the noise, for pixels in [0, 1]."""

    def score(self, suspect: Suspect, images: Tensor) -> Tensor:
        # From a copy of the generator, so that every call adds the same noise.
        noise = self.noise * torch.randn(images.shape[1:], generator=suspect.rng.clone_state())
        answers = suspect.model(images).argmax(1, keepdim=True)
        noisy = (images + noise.to(images.device)).clamp(0, 1)
        return suspect.model(noisy).softmax(1).gather(1, answers)[:, 0]
