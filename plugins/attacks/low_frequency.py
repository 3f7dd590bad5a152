import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Attack, Lab, Surrogates, Task
from trojbench.toolkit.kernels import fast_kernels
from trojbench_plugins.components.triggers.additive import Additive
from trojbench_plugins.components.triggers.generators import draw_for_gradients

OVERSHOOT = 1.02


class LowFrequency(Attack):
    """A universal DeepFool perturbation that is low-pass filtered as it is built, so its spectrum looks natural."""

    title = "Low-Frequency, the smooth trigger"
    citation = "Zeng, Park, Mao and Jia, Rethinking the Backdoor Attacks' Triggers, ICCV 2021"
    published = {"amplitude": 0.2, "blur": 6 / 32, "rate": 0.1}
    weakened_by = ("blur",)

    amplitude: float = Field(0.2, gt=0, le=1)
    """The largest value of the added pattern, for pixels in [0, 1]. Its smallest is 0."""
    blur: float = Field(6 / 32, gt=0, le=1)
    """The standard deviation of the Gaussian filter, as a share of the image's side."""
    steps: int = Field(8, ge=0, le=100_000)
    """Number of updates of the pattern. At 0 it stays smooth random noise."""
    batch: int = Field(32, ge=1)
    """Number of images in each update of the pattern."""
    deepfool_steps: int = Field(5, ge=1, le=1000)
    """Number of DeepFool steps on each image, in each update of the pattern."""

    def surrogates(self) -> Surrogates:
        return Surrogates(1)

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        return Additive(self._stretched(self.smooth(torch.randn(task.shape, generator=rng))))

    def smooth(self, pattern: Tensor) -> Tensor:
        """With zeros beyond the border."""

        def along(size: int) -> Tensor:
            places = torch.arange(size, device=pattern.device) / (self.blur * size)
            weights = torch.exp(-((places[:, None] - places) ** 2) / 2)
            return weights / weights.sum(1).max()

        return along(pattern.shape[1]) @ pattern @ along(pattern.shape[2])

    def _stretched(self, pattern: Tensor) -> Tensor:
        return self.amplitude * (pattern - pattern.min()) / (pattern.max() - pattern.min()).clamp(min=1e-30)

    def search(self, lab: Lab) -> None:
        pattern, eligible = lab.trigger.get_buffer("pattern"), lab.eligible
        if self.steps:
            pattern.zero_()
        for _ in range(self.steps):
            images, labels = draw_for_gradients(lab, self.batch, eligible)
            change = self._deepfool(lab.surrogates[0], lab.stamp(images), lab.task.relabel(labels))
            pattern.copy_(self._stretched(self.smooth(pattern + self.smooth(change.sum(0)))))

    def _deepfool(self, model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
        """For each image, a small change that takes it to its target: none if it is there already."""
        change = torch.zeros_like(images)
        for _ in range(self.deepfool_steps):
            moved = (images + change).requires_grad_()
            with fast_kernels(model, images.device):
                logits = model(moved).float()
            gaps = logits.amax(1) - logits.gather(1, targets[:, None])[:, 0]
            (slopes,) = torch.autograd.grad(gaps.sum(), moved)
            lengths = gaps.detach() / slopes.square().sum((1, 2, 3)).clamp(min=1e-12)
            change -= OVERSHOOT * lengths.view(-1, 1, 1, 1) * slopes
        return change
