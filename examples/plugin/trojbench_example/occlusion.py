import torch
from pydantic import Field

from trojbench import Defense, Evidence, Suspect


class Occlusion(Defense):
    """Suspects the class that a white corner pushes some other class towards."""

    title = "Occlusion"

    size: int = Field(5, ge=1)
    """Side of the white square, in pixels."""

    def scan(self, suspect: Suspect) -> Evidence:
        before = suspect.model(suspect.images).softmax(1)
        gains = []
        for flips in ([], [2], [3], [2, 3]):  # Each corner in turn comes to the top left.
            images = suspect.images.flip(flips)
            images[:, :, : self.size, : self.size] = 1
            gain = suspect.model(images.flip(flips)).softmax(1) - before
            gains += [gain[suspect.labels == label].mean(0) for label in suspect.labels.unique()]
        return Evidence(class_scores=torch.stack(gains).amax(0))
