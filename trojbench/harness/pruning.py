"""ACC and ASR as a poisoned model's filters are pruned."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trojbench.errors import UnsupportedError
from trojbench.harness import metrics
from trojbench.harness.job import Context, FollowUp, Result
from trojbench.harness.train import Train
from trojbench.models.tracing import Call, trace
from trojbench.pixels import batches, outputs
from trojbench.seeds import generator
from trojbench.spec import Pruning
from trojbench.training.feed import Feed

RATIOS = tuple(tenths / 10 for tenths in range(10))
DEFENDER_SHARE = 0.1
"""Of the clean training set, for Fine-Pruning."""
DEFENDER_IMAGES = (500, 5000)
TEST_IMAGES = 2000


def _calls(model: nn.Module, image: Tensor) -> list[Call]:
    """Those that give a feature map."""
    calls = [call for call in trace(model, image) if call.output.dim() == 4]
    if not any(isinstance(module, nn.Conv2d) for module, _, _ in calls):
        raise UnsupportedError("pruning needs a model with convolutions")
    return calls


def filter_norms(model: nn.Module, image: Tensor) -> dict[nn.Module, Tensor]:
    """Each filter's L1 norm, under the module to mask: its BatchNorm if it has one, whose shift would live on."""
    calls = _calls(model, image)
    norm_of = {id(source): module for module, source, _ in calls if isinstance(module, nn.BatchNorm2d)}
    return {
        norm_of.get(id(output), module): module.weight.detach().abs().sum((1, 2, 3))
        for module, _, output in calls
        if isinstance(module, nn.Conv2d)
    }


def channel_activity(model: nn.Module, images: Iterable[Tensor]) -> dict[nn.Module, Tensor]:
    """The mean activation of the last convolution's channels, at the end of its block and so past any skip path."""
    totals: dict[nn.Module, Tensor] = {}
    for batch in images:
        calls = _calls(model, batch)
        width = [module.out_channels for module, _, _ in calls if isinstance(module, nn.Conv2d)][-1]
        block, output = [(module, output) for module, _, output in calls if output.shape[1] == width][-1]
        totals[block] = totals.get(block, 0) + output.abs().mean((2, 3)).sum(0)
    return totals


def survivors(merits: dict[nn.Module, Tensor], ratio: float, by_layer: bool) -> dict[nn.Module, Tensor]:
    """Which filters are left once the weakest `ratio` of each layer, or of all layers together, is gone."""

    def keep(merit: Tensor) -> Tensor:
        return merit.argsort(stable=True).argsort() >= int(ratio * len(merit) + 1e-9)

    if by_layer:
        return {module: keep(merit) for module, merit in merits.items()}
    kept = keep(torch.cat(list(merits.values()))).split([len(merit) for merit in merits.values()])
    return dict(zip(merits, kept, strict=True))


def silence(module: nn.Module, kept: Tensor) -> None:
    def mask(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        # A module such as a ReLU may be called on other shapes too.
        return output * kept.view(-1, 1, 1) if output.dim() == 4 and output.shape[1] == len(kept) else output

    module.register_forward_hook(mask)


@dataclass(frozen=True, eq=False)
class Prune(FollowUp):
    stage = "prune"

    model: Train
    method: Pruning

    def settings(self) -> dict[str, Any]:
        return {"method": self.method}

    @property
    def passes(self) -> int:
        return len(RATIOS) * (TEST_IMAGES // 2 + (self.model.passes // 20 if self.method == "fine" else 0))

    def run(self, context: Context) -> Result:
        assert self.model.backdoor
        task, device = self.model.backdoor.task(), context.device
        images, labels = (part[:TEST_IMAGES] for part in self.model.blueprint.data.split("test"))
        model, stamp = self.model.open(context)
        assert stamp
        feed = self._defender_feed(device) if self.method == "fine" else None
        if feed:
            merits = channel_activity(model, batches(feed.images[: DEFENDER_IMAGES[0]], device))
        else:
            merits = filter_norms(model, images[:1].to(device) / 255)
        unpruned = model, merits
        curve = []
        for ratio in RATIOS:
            model, merits = copy.deepcopy(unpruned)
            for module, kept in survivors(merits, ratio, by_layer=self.method != "global").items():
                silence(module, kept)
            if feed:
                self._fine_tune(model, feed)
            asr, _ = metrics.attack_success(model, stamp, task, images, labels, device)
            acc = metrics.accuracy(outputs(model, images, device), labels)
            curve.append({"method": self.method, "ratio": ratio, "acc": acc, "asr": asr})
        return Result({"curve": curve})

    def _defender_feed(self, device: torch.device) -> Feed:
        images, labels = self.model.blueprint.data.split("train")
        count = min(max(round(DEFENDER_SHARE * len(labels)), DEFENDER_IMAGES[0]), DEFENDER_IMAGES[1])
        rows = torch.randperm(len(labels), generator=generator("defender", self.model.seed))[:count]
        return Feed(images[rows].to(device), labels[rows], device)

    def _fine_tune(self, model: nn.Module, feed: Feed) -> None:
        from trojbench.training.cohort import fit
        from trojbench.training.modules import StandardTraining

        recipe = (self.model.start or self.model).recipe.fine_tuning()
        fit([StandardTraining(model, feed, recipe, self.model.seed, builtin=not self.model.blueprint.code)])
        model.eval()
