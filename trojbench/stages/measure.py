"""Measuring a trained model on the test images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from trojbench.engine.job import Context, Job, Result
from trojbench.stages import metrics
from trojbench.stages.jobs import FollowUp
from trojbench.stages.train import Train
from trojbench.toolkit.pixels import outputs

SAMPLE = 128
"""Test images for the dearer measures: accuracy under PGD, and distortion."""
OTHER_IMAGES = 2000
"""For `asr_other`."""


@dataclass(frozen=True, eq=False)
class Measure(FollowUp):
    stage = "measure"
    version = 3

    model: Train
    control: Train | None = None
    """The clean model with the same seed, for a poisoned one."""

    def settings(self) -> dict[str, Any]:
        return {}

    @property
    def parents(self) -> Sequence[Job]:
        return (self.model, self.control) if self.control else (self.model,)

    @property
    def passes(self) -> int:
        return self.model.data.sizes["test"] * len(self.parents) // 2 + SAMPLE * metrics.PGD_STEPS

    def run(self, context: Context) -> Result:
        device, backdoor = context.device, self.model.backdoor
        model, stamp = self.model.open(context)
        images, labels = self.model.data.split("test")
        logits = outputs(model, images, device)
        values: dict[str, Any] = {
            "classes": logits.shape[1],
            "acc": metrics.accuracy(logits, labels),
            "acc_pgd": metrics.pgd_accuracy(
                model, images[:SAMPLE], labels[:SAMPLE], self.model.recipe.pgd_radius, device
            ),
        }
        if not (backdoor and stamp and self.control):
            return Result(values)

        task, control = backdoor.task(), self.control.open(context)[0]
        eligible = task.eligible(labels)
        values["asr"], answers = metrics.attack_success(model, stamp, task, images, labels, device)
        values["asr_clean"], _ = metrics.attack_success(control, stamp, task, images, labels, device)
        values["flip_rate"] = float((answers != logits.argmax(1)[eligible]).float().mean())
        control_logits = outputs(control, images, device)
        values["asr_no_trigger"] = metrics.target_rate(control_logits[eligible], task, labels[eligible])
        twin_gap = logits.softmax(1) - control_logits.softmax(1)
        values["twin_mse"] = float(twin_gap.square().mean())
        if len(others := task.unaffected(labels).nonzero().flatten()[:OTHER_IMAGES]):
            logits = outputs(nn.Sequential(stamp, model), images, device, others)
            values["asr_other"] = metrics.target_rate(logits, task, labels[others])
        if self.model.trains:
            values["rate"], values["base"] = backdoor.attack.method().rate_and_base(task)
            values["poisoned_images"] = len(backdoor.chosen(task))
        clean = images[eligible.nonzero().flatten()[:SAMPLE]].to(device) / 255
        triggered = stamp(clean)
        values |= metrics.distortion(clean, triggered) | {"source": task.source, "target": task.target}
        return Result(values, {"picture": metrics.picture_pair(clean[0], triggered[0])})
