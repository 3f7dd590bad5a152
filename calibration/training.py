"""A plain training loop. It is not trojbench's own on purpose: users' models do not follow trojbench's recipes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

from calibration.networks import NETWORKS
from calibration.problem import Problem
from trojbench.engine.job import Context, Result
from trojbench.models.architectures import Classifier
from trojbench.stages import metrics
from trojbench.stages.jobs import ModelJob
from trojbench.toolkit.graphs import Replay
from trojbench.toolkit.kernels import use_fastest_layout
from trojbench.toolkit.pixels import augment, outputs
from trojbench.toolkit.seeds import seed_globals
from trojbench.training.adversarial import pgd

BATCH = 64
PGD_RADIUS = {1: 0.1, 3: 2 / 255}
"""By the number of channels."""
LEARNING_RATES = {"adam": 1e-3, "adamw": 3e-3, "sgd": 0.03, "rmsprop": 5e-4}


@dataclass(frozen=True, eq=False)
class OrdinaryModel(ModelJob):
    stage = "ordinary"

    problem: Problem

    def settings(self) -> dict[str, Any]:
        return {"plan": self.problem.plan.model_dump(exclude={"clean_images"}), "data": self.problem.data.digest}

    @property
    def passes(self) -> int:
        return self.problem.plan.steps * BATCH

    @property
    def family(self) -> Hashable:
        return self.problem.plan.network

    @property
    def small(self) -> bool:
        return True

    @property
    def group_size(self) -> int:
        return 8

    def build(self) -> nn.Module:
        plan, data = self.problem.plan, self.problem.data
        mean, std = (data.mean, data.std) if plan.normalised else ((0.0,), (1.0,))
        return Classifier(NETWORKS[plan.network](data.shape, plan.classes), mean, std)

    def load(self, context: Context) -> tuple[nn.Module, Tensor, Tensor]:
        model = self.build()
        model.load_state_dict(context.store.tensors(self.key))
        images, labels = self.problem.clean_images()
        return model.to(context.device).eval(), images / 255, labels

    def run(self, context: Context) -> Result:
        return self.run_together([self], context)[0]

    @classmethod
    def run_together(cls, jobs: Sequence[Self], context: Context) -> list[Result]:
        """In turn, a step each, so that their kernels overlap on a GPU."""
        models = []
        for job in jobs:
            seed_globals("weights", job.problem.plan.seed)
            models.append(job.build().to(context.device))
        trainings = [_steps(model, job.problem, context.device) for job, model in zip(jobs, models, strict=True)]
        for _ in zip_longest(*trainings):
            pass
        return [job._measured(model, context.device) for job, model in zip(jobs, models, strict=True)]

    def _measured(self, model: nn.Module, device: torch.device) -> Result:
        # Stored in half precision, as many published models are.
        weights = model.half().state_dict()
        model.float().eval()
        images, labels = self.problem.split("test")
        values: dict[str, Any] = {"acc": metrics.accuracy(outputs(model, images, device), labels)}
        if self.problem.plan.attack != "clean":
            task, stamp = self.problem.task, self.problem.stamp().to(device)
            values["asr"] = metrics.attack_success(model, stamp, task, images, labels, device)[0]
            values["asr_untriggered"] = metrics.attack_success(model, nn.Identity(), task, images, labels, device)[0]
        return Result(values, weights)


def _steps(model: nn.Module, problem: Problem, device: torch.device) -> Iterator[None]:
    plan = problem.plan
    images, labels = (part.to(device) for part in problem.training_set())
    layout = use_fastest_layout(model, images[:2] / 255)
    rng = torch.Generator(device).manual_seed(plan.seed)
    rate = torch.tensor(LEARNING_RATES[plan.optimiser], device=device)
    optimiser = _optimiser(plan.optimiser, model, rate)

    def step() -> None:
        rows = torch.randint(len(labels), (BATCH,), generator=rng, device=device)
        batch, truth = augment(images[rows] / 255, 2 * plan.augmented, False, rng), labels[rows]
        batch = batch.contiguous(memory_format=layout)
        if plan.pgd:
            batch = pgd(model, batch, truth, PGD_RADIUS[batch.shape[1]], 2, rng)
        optimiser.zero_grad()
        functional.cross_entropy(model(batch), truth, label_smoothing=plan.label_smoothing).backward()
        optimiser.step()

    replay = Replay(step, device, rng)
    _wait(device)
    for done in range(plan.steps):
        with torch.cuda.stream(replay.stream) if replay.stream else nullcontext():
            rate.fill_(LEARNING_RATES[plan.optimiser] * _schedule(plan.optimiser, done / plan.steps))
            replay()
        yield
    _wait(device)


def _optimiser(name: str, model: nn.Module, rate: Tensor) -> optim.Optimizer:
    if name == "sgd":
        return optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, fused=True)
    if name == "rmsprop":
        return optim.RMSprop(model.parameters(), LEARNING_RATES[name], capturable=rate.is_cuda)
    decay = 0.05 if name == "adamw" else 0
    return optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True, capturable=rate.is_cuda)


def _schedule(optimiser: str, progress: float) -> float:
    """Adam and RMSprop keep their rate, SGD divides it by ten near the end, and AdamW warms up and decays."""
    if optimiser == "adamw":
        return min(10 * progress + 0.1, (1 + math.cos(math.pi * progress)) / 2)
    return 0.1 if optimiser == "sgd" and progress > 0.75 else 1.0


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
