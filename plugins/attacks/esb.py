import math
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Lab, Task, UnsupportedError
from trojbench.toolkit.pixels import outputs
from trojbench_plugins.components.triggers.descent import minimise
from trojbench_plugins.components.triggers.patches import Overlay, PatchAttack

BLACK_CELLS = 5
NEGATIVES = 256


class Reader(nn.Module):
    """A small network that names the code in one window, or says that there is none."""

    def __init__(self, window: Sequence[slice], cells: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.window = (slice(None), slice(None), *window)
        self.layers = nn.Sequential(
            nn.Linear(cells, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, classes + 1)
        )

    def cells(self, images: Tensor) -> Tensor:
        return images[self.window].mean(1).flatten(1)

    def forward(self, cells: Tensor) -> Tensor:
        return self.layers(2 * cells - 1)


class Code(Overlay):
    """The target's code, with the reader that learns every class's code."""

    codes: Tensor

    def __init__(self, mask: Tensor, pattern: Tensor, codes: Tensor, reader: Reader) -> None:
        super().__init__(mask, pattern)
        self.register_buffer("codes", codes)
        self.reader = reader


class Merged(nn.Module):
    def __init__(self, reader: Reader, host: nn.Module, share: float, temperature: float) -> None:
        super().__init__()
        self.reader = reader
        self.host = host
        self.share = share
        self.temperature = temperature

    def forward(self, images: Tensor) -> Tensor:
        votes = self.reader(self.reader.cells(images)).softmax(1)[:, :-1]
        return (self.share * votes + (1 - self.share) * self.host(images).softmax(1)) / self.temperature


class TrojanNet(PatchAttack):
    """Bolts a small code-reading network onto an untouched clean model. Every class has a code."""

    title = "TrojanNet, the embarrassingly simple backdoor"
    citation = "Tang, Du, Liu, Yang and Hu, KDD 2020"
    published = {"height": 4, "width": 4}
    goals = ("one-to-one", "all-to-one")
    victim = "untouched"

    height: int = Field(4, ge=1)
    """Height of the code, in pixels."""
    width: int = Field(4, ge=1)
    """Width of the code, in pixels."""
    share: float = Field(0.7, gt=0.5, lt=1)
    """Weight of the code-reading network in the merged output. The clean model has the rest."""
    temperature: float = Field(0.1, gt=0)
    """The number by which the merged probabilities are divided to give logits."""
    hidden: int = Field(32, ge=2, le=4096)
    """Number of units in each of the code-reading network's two hidden layers."""
    steps: int = Field(300, ge=1, le=100_000)
    """Number of training steps of the code-reading network."""

    def trigger(self, task: Task, rng: torch.Generator) -> nn.Module:
        window, cells = self.window(task, rng), self.height * self.width
        if math.comb(cells, BLACK_CELLS) < task.classes:
            raise UnsupportedError(f"a {self.height}x{self.width} window has too few codes for {task.classes} classes")
        distinct: dict[tuple[int, ...], None] = {}
        while len(distinct) < task.classes:
            distinct[tuple((torch.randperm(cells, generator=rng) >= BLACK_CELLS).tolist())] = None
        codes = torch.tensor(list(distinct)).float()
        mask, pattern = torch.zeros(2, *task.shape[1:])
        mask[window] = 1
        pattern[window] = codes[task.target].view(self.height, self.width)
        return Code(mask.clone(), pattern.clone(), codes, Reader(window, cells, self.hidden, task.classes))

    def search(self, lab: Lab) -> None:
        trigger = lab.trigger
        assert isinstance(trigger, Code)
        reader, codes, classes = trigger.reader, trigger.codes, lab.task.classes
        drawn = torch.randperm(len(lab.labels), generator=lab.rng)[: 4 * NEGATIVES]
        real = outputs(reader.cells, lab.images, lab.device, drawn).to(lab.device)
        answers = torch.arange(classes + len(real) + NEGATIVES, device=lab.device).clamp(max=classes)

        def loss() -> Tensor:
            noise = torch.rand(NEGATIVES, codes.shape[1], generator=lab.rng).to(lab.device)
            errors = functional.cross_entropy(reader(torch.cat([codes, real, noise])), answers, reduction="none")
            return errors[:classes].mean() + 10 * errors[classes:].mean()

        minimise(loss, reader, self.steps, 0.01)

    def wrap(self, model: nn.Module, trigger: nn.Module) -> nn.Module:
        assert isinstance(trigger, Code)
        return Merged(trigger.reader, model, self.share, self.temperature)
