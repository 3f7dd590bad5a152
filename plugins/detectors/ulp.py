"""Universal litmus patterns: images, learnt from a zoo, whose logits give a backdoor away."""

from collections.abc import Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from trojbench import Suspect, ZooDefense
from trojbench.toolkit.graphs import Replay
from trojbench_plugins.components.inversion.network import GradientDefense


class LitmusPatterns(GradientDefense, ZooDefense):
    """Learns a few input images together with a linear classifier on the logits that they produce."""

    title = "ULP, universal litmus patterns"
    citation = (
        "Kolouri, Saha, Pirsiavash and Hoffmann. Universal Litmus Patterns: Revealing Backdoor Attacks in CNNs. "
        "CVPR 2020"
    )

    patterns: int = Field(10, ge=1, le=100)
    """Number of input images to learn."""
    steps: int = Field(40, ge=1)
    """Number of gradient steps, each over the whole zoo."""
    pattern_rate: float = Field(0.05, ge=0, le=1)
    """Learning rate of the Adam optimiser on the images. At 0 they stay random."""
    classifier_rate: float = Field(0.01, gt=0)
    """Learning rate of the Adam optimiser on the classifier."""
    sort: bool = True
    """Whether to sort each pattern's logits, so that it does not matter which class is the target."""

    def read(self, patterns: Tensor, suspect: Suspect) -> Tensor:
        logits = suspect.model(patterns)
        centred = logits - logits.mean(1, keepdim=True)
        return (centred.sort(1).values if self.sort else centred).flatten()

    def learn(self, zoo: Sequence[Suspect], poisoned: Tensor) -> dict[str, Tensor]:
        device = zoo[0].device
        patterns = torch.rand(self.patterns, *zoo[0].images.shape[1:], generator=zoo[0].rng).to(device)
        labels = poisoned.to(device, torch.float32)
        shares = 0.5 / torch.where(labels > 0, labels.sum(), (1 - labels).sum())
        with torch.no_grad():
            readings = torch.stack([self.read(patterns, suspect) for suspect in zoo])
        weights = torch.zeros_like(readings[0])
        learnt = {"patterns": patterns, "weights": weights, "centre": weights.clone(), "scale": weights.clone()}
        groups = [{"params": [patterns], "lr": self.pattern_rate}, {"params": [weights], "lr": self.classifier_rate}]
        for tensor in (patterns, weights):
            tensor.requires_grad_().grad = torch.zeros_like(tensor)
        optimiser = torch.optim.Adam(groups, capturable=device.type == "cuda")

        def standardise() -> None:
            # Centring on the midpoint of the two groups stands in for a bias.
            learnt["centre"].copy_(shares @ readings)
            learnt["scale"].copy_((shares @ (readings - learnt["centre"]).square()).sqrt() + 1e-3)

        def step() -> None:
            standardise()
            optimiser.zero_grad(set_to_none=False)
            # One model's graph is alive at a time.
            for index, suspect in enumerate(zoo):
                reading = self.read(patterns, suspect)
                loss = binary_cross_entropy_with_logits(log_odds(learnt, reading), labels[index])
                (shares[index] * loss).backward()
                readings[index] = reading.detach()
            optimiser.step()
            patterns.detach().clamp_(0, 1)

        replay = Replay(step, device)
        with torch.enable_grad():
            for _ in range(self.steps):
                replay()
        with torch.no_grad():
            readings = torch.stack([self.read(patterns, suspect) for suspect in zoo])
        standardise()
        return {name: tensor.detach().cpu() for name, tensor in learnt.items()}

    @torch.no_grad()
    def judge(self, learnt: Mapping[str, Tensor], suspect: Suspect) -> float:
        reading = self.read(learnt["patterns"].to(suspect.device), suspect).cpu()
        return float(log_odds(learnt, reading).double().sigmoid())


def log_odds(learnt: Mapping[str, Tensor], reading: Tensor) -> Tensor:
    return learnt["weights"] @ ((reading - learnt["centre"]) / learnt["scale"])
