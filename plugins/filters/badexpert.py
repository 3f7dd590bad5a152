"""BaDExpert."""

import copy
from functools import partial

import torch
from pydantic import Field
from torch import Tensor, nn

from trojbench import InputError, Suspect, UnsupportedError
from trojbench.toolkit.pixels import gradient_batch, outputs
from trojbench.toolkit.tuning import fine_tune
from trojbench_plugins.components.input_filters import PreparedFilter

ROUND_STEPS = 4
MOST_ROUNDS = 30
LR_GROWTH = 1.3
JUDGED_IMAGES = 100


class BaDExpert(PreparedFilter):
    """Suspects a label that a copy which has unlearnt the clean task still gives, and a fine-tuned copy doubts."""

    title = "BaDExpert, a backdoor expert beside a fine-tuned model"
    citation = "Xie, Qi, He, Li, Wang and Mittal, BaDExpert, ICLR 2024"

    unlearning_lr: float = Field(0.001, gt=0, le=10)
    """Starting learning rate of the training on wrong labels. It grows until the clean task is unlearnt."""
    unlearnt_accuracy: float = Field(0.2, ge=0, lt=1)
    """The unlearning stops once the accuracy on the clean images is at most this."""
    epochs: int = Field(10, ge=1, le=10_000)
    """Number of epochs for which the second copy is fine-tuned on the right labels."""
    lr: float = Field(0.1, gt=0, le=10)
    """Starting learning rate of the fine-tuning on the right labels."""
    crop: int = Field(4, ge=0, le=1000)
    """The largest random shift of a training image, in pixels."""

    def check(self, suspect: Suspect) -> None:
        if not list(suspect.model.parameters()):
            raise UnsupportedError("BaDExpert trains copies of the model, which has no parameters")

    def prepare(self, suspect: Suspect) -> nn.Module:
        batch = min(64, max(2, gradient_batch(suspect.images)))
        train = partial(fine_tune, images=suspect.images, rng=suspect.rng, batch=batch, crop=self.crop)
        expert, wrong = copy.deepcopy(suspect.model), (suspect.labels + 1) % suspect.classes
        for done in range(MOST_ROUNDS):
            train(expert, labels=wrong, steps=ROUND_STEPS, lr=self.unlearning_lr * LR_GROWTH**done)
            if _accuracy(expert, suspect, "unlearning_lr") <= self.unlearnt_accuracy:
                break
        steps = self.epochs * -(-len(suspect.labels) // batch)
        tuned = train(copy.deepcopy(suspect.model), labels=suspect.labels, steps=steps, lr=self.lr)
        _accuracy(tuned, suspect, "lr")
        for trained in (expert, tuned):
            trained.requires_grad_(False).zero_grad()
        return Comparison(suspect.model, expert, tuned)


class Comparison(nn.Module):
    def __init__(self, model: nn.Module, expert: nn.Module, tuned: nn.Module) -> None:
        super().__init__()
        self.model, self.expert, self.tuned = model, expert, tuned

    def forward(self, images: Tensor) -> Tensor:
        labels = outputs(self.model, images).argmax(1, keepdim=True)
        expert, tuned = (outputs(each, images).softmax(1).gather(1, labels)[:, 0] for each in (self.expert, self.tuned))
        return -torch.minimum(2 * tuned / expert.clamp(min=1e-8), (1 - expert) / (0.5 - tuned).clamp(min=1e-8))


def _accuracy(model: nn.Module, suspect: Suspect, setting: str) -> float:
    rows = torch.randperm(len(suspect.labels), generator=suspect.rng)[:JUDGED_IMAGES]
    logits = outputs(model, suspect.images, rows=rows)
    if not logits.isfinite().all():
        raise InputError(f"BaDExpert's training diverged on this model. Lower badexpert.{setting}.")
    return float((logits.argmax(1) == suspect.labels[rows]).float().mean())
