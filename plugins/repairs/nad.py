"""Neural Attention Distillation."""

import copy

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trojbench import Suspect, UnsupportedError
from trojbench.toolkit.tracing import watch
from trojbench.toolkit.tuning import fine_tune
from trojbench_plugins.components.tuning import TuningRepair

STAGE_WEIGHTS = (1, 1, 0.5)
"""From the last stage backwards."""


class AttentionDistillation(TuningRepair):
    """Fine-tunes a teacher, and then trains the model to look where the teacher looks."""

    title = "NAD, neural attention distillation"
    citation = "Li, Lyu, Koren, Lyu, Li and Ma, Neural Attention Distillation, ICLR 2021"

    lr: float = Field(0.1, gt=0)
    """Starting learning rate of the SGD optimiser, for the teacher and the student."""
    teacher_steps: int = Field(100, ge=1, le=1_000_000)
    """Number of fine-tuning steps of the teacher."""
    beta: float = Field(1000, ge=0)
    """Weight of the difference in attention, at the last two stages. The one before has half of it."""

    def check(self, suspect: Suspect) -> None:
        if not attention(suspect.model, suspect.images[:2])[1]:
            raise UnsupportedError("NAD needs convolutions, whose maps show where the model looks")

    def repair(self, suspect: Suspect) -> nn.Module:
        teacher, student = copy.deepcopy(suspect.model), suspect.model.train()
        clean = suspect.images, suspect.labels, suspect.rng
        fine_tune(teacher, *clean, steps=self.teacher_steps, lr=self.lr, batch=self.batch, crop=self.crop)

        def loss(images: Tensor, labels: Tensor) -> Tensor:
            logits, maps = attention(student, images)
            with torch.no_grad():
                wanted = attention(teacher, images)[1]
            stages = zip(STAGE_WEIGHTS, maps, wanted, strict=False)
            difference = sum(weight * functional.mse_loss(own, taught) for weight, own, taught in stages)
            return functional.cross_entropy(logits, labels) + self.beta * difference

        self.minimise(suspect, self.sgd(student.parameters(), weight_decay=1e-4), loss)
        return student


def attention(model: nn.Module, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The logits, and from the last stage backwards each one's sum of squares over channels, at unit length.

    A stage is all the layers at one resolution, and its output is that of the largest module that ends at it.
    """
    with watch(model.modules(), lambda call: call) as calls:
        logits = model(images)
    sides = {call.output.shape[2:] for call in calls if isinstance(call.module, nn.Conv2d)} - {(1, 1)}
    ends = [call for call in calls if isinstance(call.output, Tensor) and call.output.shape[2:] in sides]
    ends.sort(key=lambda call: len(list(call.module.modules())))
    by_side = {call.output.shape[2:]: call.output for call in ends}
    stages = [by_side[side] for side in sorted(sides)[: len(STAGE_WEIGHTS)]]
    return logits, [functional.normalize(output.float().square().sum(1).flatten(1), eps=1e-6) for output in stages]
