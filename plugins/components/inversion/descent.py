"""The engine of the inversion methods: many triggers optimised in one batch, in chunks of bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trojbench import Suspect
from trojbench.toolkit.graphs import Replay
from trojbench_plugins.components.inversion.families import MASKED, Family
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.progress import Progress, unreported

ANY_SOURCE = -1


@dataclass(frozen=True)
class Goals:
    """What each of several triggers should do: send images of its source class to its target."""

    sources: Tensor
    targets: Tensor

    @classmethod
    def from_any(cls, targets: Tensor) -> Goals:
        return cls(torch.full_like(targets, ANY_SOURCE), targets)

    @classmethod
    def every_class(cls, suspect: Suspect) -> Goals:
        return cls.from_any(torch.arange(suspect.classes, device=suspect.device))

    @classmethod
    def every_target(cls, suspect: Suspect) -> Goals:
        """Each class for which there is an image of another class."""
        goals = cls.every_class(suspect)
        return goals[goals.eligible(suspect.labels).any(1)]

    @classmethod
    def every_pair(cls, suspect: Suspect) -> Goals:
        """From each class that has images to each other class."""
        classes = torch.arange(suspect.classes, device=suspect.device)
        sources, targets = torch.cartesian_prod(suspect.labels.unique(), classes).T
        return cls(sources, targets)[sources != targets]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | slice) -> Goals:
        return Goals(self.sources[rows], self.targets[rows])

    def eligible(self, labels: Tensor) -> Tensor:
        """Goals by images: whether the trigger is meant for the image."""
        sources, targets = self.sources[:, None], self.targets[:, None]
        return torch.where(sources == ANY_SOURCE, labels != targets, labels == sources)

    def draw(self, suspect: Suspect, steps: int, batch: int) -> Tensor:
        """Indices of eligible images, steps x goals x batch."""
        weights = self.eligible(suspect.labels).float().cpu()
        drawn = torch.multinomial(weights, steps * batch, replacement=True, generator=suspect.rng)
        return drawn.view(len(self), steps, batch).transpose(0, 1).to(suspect.device)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Each goal's mean loss. The logits are goals x batch x classes."""
        return -self.of_target(logits.log_softmax(2)).mean(1)

    def success(self, logits: Tensor) -> Tensor:
        return (logits.argmax(2) == self.targets[:, None]).float().mean(1)

    def margins(self, logits: Tensor) -> Tensor:
        """Goals by batch: the target's logit less the largest other one."""
        is_target = torch.arange(logits.shape[2], device=logits.device) == self.targets[:, None, None]
        return self.of_target(logits) - logits.masked_fill(is_target, -torch.inf).amax(2)

    def of_target(self, logits: Tensor) -> Tensor:
        return logits.take_along_dim(self.targets[:, None, None], 2)[..., 0]


def chunks(count: int, batch: int, network: Network, suspect: Suspect) -> Iterator[slice]:
    """Runs of rows whose batches fit in memory together. Past the deadline, none follows the first."""
    rows = max(1, network.capacity // batch)
    for first in range(0, count, rows):
        if first and suspect.out_of_time():
            return
        yield slice(first, first + rows)


def for_every_class(suspect: Suspect, goals: Goals, scores: Tensor) -> Tensor:
    """Class scores from those of the first goals. A class that has none gets their median."""
    return scores.quantile(0.5).repeat(suspect.classes).index_copy(0, goals.targets[: len(scores)], scores)


def descend(
    suspect: Suspect,
    parameters: Sequence[Tensor],
    loss: Callable[[Tensor], Tensor],
    schedule: Tensor,
    learning_rate: float,
    project: Callable[[], object] = lambda: None,
    progress: Progress = unreported,
) -> None:
    """Take an Adam step on the sum of `loss(row)` for each row of `schedule`, or until the deadline.

    The step is replayed as a CUDA graph, so `loss` and `project` may change state only in place.
    """
    optimiser = torch.optim.Adam(parameters, learning_rate, (0.5, 0.9), fused=True, capturable=schedule.is_cuda)

    def step(row: Tensor) -> None:
        optimiser.zero_grad()
        with torch.enable_grad():
            loss(row).sum().backward(inputs=list(parameters))
        optimiser.step()
        with torch.no_grad():
            project()

    repeat(suspect, parameters, step, schedule, progress)


def repeat(
    suspect: Suspect,
    parameters: Sequence[Tensor],
    step: Callable[[Tensor], None],
    schedule: Tensor,
    progress: Progress = unreported,
) -> None:
    """Replay `step(row)` for each row of `schedule`, or until the deadline. Meanwhile `parameters` take gradients."""
    current = schedule[0].clone()
    for parameter in parameters:
        parameter.requires_grad_()
    replay = Replay(lambda: step(current), suspect.device)
    for done, row in enumerate(schedule, 1):
        current.copy_(row)
        replay()
        progress(done / len(schedule))
        if suspect.out_of_time():
            break
    for parameter in parameters:
        parameter.requires_grad_(False).grad = None
    # A graph's memory is otherwise held until this process runs out, which starves others on the same GPU.
    del replay
    torch.cuda.empty_cache()


def triggered_logits(network: Network, family: Family, values: Tensor, images: Tensor) -> Tensor:
    """Triggers x images x classes: every trigger on the same images, without gradients."""
    rows = []
    for some in values.split(max(1, network.capacity // len(images))):
        batches = images.split(network.capacity)
        rows.append(torch.cat([network.logits(family.apply(some, b.expand(len(some), *b.shape))) for b in batches], 1))
    return torch.cat(rows)


class Smallest:
    """Steers each trigger's size penalty so that it only just works, and keeps the smallest one that did."""

    MEMORY = 0.75
    """Success is smoothed over steps, so that one lucky batch does not count."""

    def __init__(self, values: Tensor, penalty: float, bound: float, gain: float) -> None:
        self.bound, self.gain = bound, gain
        self.values = values.clone()
        self.sizes = values.new_full((len(values),), torch.inf)
        """Infinite where no trigger has worked."""
        self.penalties = torch.full_like(self.sizes, penalty)
        self.success = torch.zeros_like(self.sizes)

    def penalise(self, values: Tensor, sizes: Tensor, success: Tensor) -> Tensor:
        """Note how these triggers did on a batch, and return the loss for their sizes."""
        with torch.no_grad():
            self.success.lerp_(success, 1 - self.MEMORY)
            better = (self.success >= self.bound) & (success >= self.bound) & (sizes < self.sizes)
            self.sizes.copy_(torch.where(better, sizes, self.sizes))
            self.values.copy_(torch.where(better.view(-1, 1, 1, 1), values, self.values))
            self.penalties.mul_((self.gain * (success - self.bound).clamp(min=self.bound - 1)).exp())
        return self.penalties * sizes


def masked_loss(network: Network, goals: Goals, values: Tensor, smallest: Smallest, images: Tensor) -> Tensor:
    """Neural Cleanse's loss for each masked trigger on its batch, with the size penalty that `smallest` steers."""
    logits = network(MASKED.apply(values, images))
    return goals.cross_entropy(logits) + smallest.penalise(values, MASKED.size(values), goals.success(logits))
