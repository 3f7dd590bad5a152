import torch
from pydantic import Field
from torch import Tensor

from trojbench import Lab
from trojbench_plugins.attacks.tb import Blend
from trojbench_plugins.components.triggers.adaptive import AdaptiveAttack
from trojbench_plugins.components.triggers.patches import Overlay


class AdaptiveBlend(AdaptiveAttack, Blend):
    """Trains on random faint tiles of a blend, with cover images, so that the poison does not cluster in features."""

    title = "Adaptive-Blend"
    citation = "Qi, Xie, Li, Mahloujifar and Mittal, Revisiting the Assumption of Latent Separability, ICLR 2023"
    published = {"opacity": 0.2, "training_opacity": 0.15, "tile_share": 0.5, "rate": 0.003}

    cover: float = Field(0.003, ge=0, le=1)
    """The share of the training set that wears the trigger and keeps its label."""
    training_opacity: float = Field(0.15, gt=0, le=1)
    """Opacity of the key image in training. Test images get it at `opacity`."""
    tiles: int = Field(4, ge=1, le=64)
    """Number of tiles into which the key image is cut, along each side."""
    tile_share: float = Field(0.5, gt=0, le=1)
    """The share of the tiles that a training image shows."""

    def poison(self, lab: Lab, images: Tensor, labels: Tensor) -> Tensor:
        ranks = torch.rand(len(images), 1, self.tiles**2, generator=lab.rng).argsort()
        shown = (ranks < max(1, round(self.tile_share * self.tiles**2))).float().unflatten(2, (self.tiles, self.tiles))
        masks = torch.nn.functional.interpolate(shown.to(lab.device), images.shape[2:])
        return lab.stamp_with(Overlay(self.training_opacity * masks, lab.trigger.get_buffer("pattern")), images)
