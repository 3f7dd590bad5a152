import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Attack, Lab, Surrogates, Task
from trojbench.api.attack import can_be_poisoned
from trojbench.toolkit.kernels import fast_kernels
from trojbench.toolkit.pixels import augment
from trojbench_plugins.components.triggers.additive import Additive
from trojbench_plugins.components.triggers.descent import minimise
from trojbench_plugins.components.triggers.generators import draw_for_gradients


class Narcissus(Attack):
    """Learns the pattern that makes target-class images most like their class, and adds it to a few of them."""

    title = "Narcissus"
    citation = "Zeng, Pan, Just, Lyu, Qiu and Jia, Narcissus, CCS 2023"
    goals = ("all-to-one",)
    published = {"bound": 16 / 255, "magnification": 3, "rate": 0.0005}

    rate: float | None = Field(0.005, gt=0, le=1)
    """The share of the images in `base` to poison."""
    bound: float = Field(16 / 255, gt=0, le=1)
    """The most that the trigger changes a pixel of a training image, for pixels in [0, 1]."""
    magnification: float = Field(3, ge=1)
    """How many times stronger the pattern is on test images than on training images."""
    steps: int = Field(100, ge=0, le=100_000)
    """Number of optimisation steps on the pattern."""
    batch: int = Field(64, ge=1)
    """Number of images of the target class in each optimisation step."""
    lr: float = Field(0.1, gt=0)
    """Learning rate of the Adam optimiser on the pattern."""

    @property
    def keeps_labels(self) -> bool:
        return True

    def stronger_than_published(self, poisoned_share: float) -> list[str]:
        return [*super().stronger_than_published(poisoned_share), "its surrogate knows every class (paper: the target)"]

    def surrogates(self) -> Surrogates:
        return Surrogates(1)

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        return Additive(self.magnification * self.bound * (2 * torch.rand(task.shape, generator=rng) - 1))

    def search(self, lab: Lab) -> None:
        model, own = lab.surrogates[0], can_be_poisoned(self, lab.task, lab.labels).nonzero().flatten()
        unbounded = nn.ParameterList([torch.zeros(lab.task.shape, device=lab.device)])
        shifts = torch.Generator(lab.device).manual_seed(lab.rng.initial_seed())

        def loss() -> Tensor:
            images, labels = draw_for_gradients(lab, self.batch, own)
            images = augment(images, min(lab.task.shape[1:]) // 8, False, shifts)
            stamped = lab.stamp_with(Additive(self.bound * unbounded[0].tanh()), images)
            with fast_kernels(model, lab.device):
                logits = model(stamped).float()
            # The logarithm of a cross-entropy near 0, which itself would round to 0 and leave no gradient.
            rivals = logits.scatter(1, labels[:, None], -torch.inf) - logits.gather(1, labels[:, None])
            return rivals.logsumexp((0, 1))

        minimise(loss, unbounded, self.steps, self.lr)
        if self.steps:
            lab.trigger.get_buffer("pattern").copy_(self.magnification * self.bound * unbounded[0].detach().tanh())

    def poison(self, lab: Lab, images: Tensor, labels: Tensor) -> Tensor:
        return lab.stamp_with(Additive(lab.trigger.get_buffer("pattern") / self.magnification), images)
