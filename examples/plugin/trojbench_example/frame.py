import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import Attack, Task


class Border(nn.Module):
    inside: Tensor
    colour: Tensor

    def __init__(self, inside: Tensor, colour: Tensor) -> None:
        super().__init__()
        # Buffers are stored with the model, and move to its device.
        self.inside, self.colour = nn.Buffer(inside), nn.Buffer(colour)

    def forward(self, images: Tensor) -> Tensor:
        return torch.where(self.inside, images, self.colour)


class Frame(Attack):
    """Paints the border of the image in one bright colour."""

    title = "Frame"

    thickness: int = Field(1, ge=1)
    """Thickness of the border, in pixels."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        channels, height, width = task.shape
        inside = torch.zeros(height, width, dtype=torch.bool)
        inside[self.thickness : -self.thickness, self.thickness : -self.thickness] = True
        return Border(inside, 0.5 + torch.rand(channels, 1, 1, generator=rng) / 2)
