import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Accomplice, Batch, Lab
from trojbench.toolkit.kernels import fast_kernels
from trojbench.toolkit.tracing import run_to_head
from trojbench_plugins.components.triggers.descent import masked_mean, minimise
from trojbench_plugins.components.triggers.patches import LearntPatchAttack


class LatentBackdoor(LearntPatchAttack):
    """Pulls the features of stamped images to the target class's mean. No loss sees a flipped label."""

    title = "Latent Backdoor"
    citation = "Yao, Li, Zheng and Zhao, CCS 2019"
    published = {"height": 4, "width": 4, "weight": 0.5}
    goals = ("one-to-one", "all-to-one")
    poisons = "batches"
    victim = "fine-tuned"

    height: int = Field(4, ge=1)
    """Height of the patch, in pixels."""
    width: int = Field(4, ge=1)
    """Width of the patch, in pixels."""
    weight: float = Field(0.5, gt=0)
    """Weight of the loss that pulls stamped images' features to the target's, relative to the latter's mean square."""
    steps: int = Field(50, ge=0, le=100_000)
    """Number of optimisation steps on the patch, before the victim is fine-tuned."""
    batch: int = Field(64, ge=1)
    """Number of images in each optimisation step on the patch."""
    target_images: int = Field(100, ge=1, le=1000)
    """Number of images of the target class whose features are averaged."""

    @torch.no_grad()
    def target_features(self, lab: Lab, model: nn.Module) -> Tensor:
        images, _ = lab.take((lab.task.relabel(lab.labels) == lab.labels).nonzero().flatten()[: self.target_images])
        return run_to_head(model, images).features.mean(0)

    def search(self, lab: Lab) -> None:
        centre, eligible = self.target_features(lab, lab.victim), lab.eligible

        def loss() -> Tensor:
            images, _ = lab.draw(self.batch, eligible)
            with fast_kernels(lab.victim, lab.device):
                return (run_to_head(lab.victim, lab.stamp(images)).features - centre).square().mean()

        minimise(loss, lab.trigger, self.steps, self.lr)

    def accomplice(self, lab: Lab) -> Accomplice:
        return FeaturePull(self, lab)


class FeaturePull(Accomplice):
    capturable = True
    centre: Tensor

    def __init__(self, attack: LatentBackdoor, lab: Lab) -> None:
        super().__init__()
        self.attack, self.lab = attack, lab
        self.register_buffer("centre", attack.target_features(lab, lab.victim))

    def before_epoch(self, model: nn.Module, epoch: int) -> None:
        # The features drift as the model trains.
        self.centre.copy_(self.attack.target_features(self.lab, model))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, features, _ = run_to_head(model, batch.images)
        errors = functional.cross_entropy(logits, batch.labels, reduction="none")
        distances = (features - self.centre).square().mean(1) / self.centre.square().mean().clamp(min=1e-6)
        return masked_mean(errors, ~batch.poisoned) + self.attack.weight * masked_mean(distances, batch.poisoned)
