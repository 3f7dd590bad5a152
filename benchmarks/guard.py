"""What `trojbench.guard` adds to the time of a model."""

import time
from collections.abc import Iterator
from functools import partial

import torch

import trojbench
from benchmarks.workbench import Timing
from trojbench.models.architectures import build
from trojbench.toolkit.pixels import outputs

MODELS = {"lenet5": ((1, 28, 28), 10_000), "resnet9": ((3, 32, 32), 2000), "resnet18": ((3, 224, 224), 100)}
"""The shape of the images, and how many are served."""
CLEAN_IMAGES, CLASSES = 300, 10


def guarding() -> Iterator[Timing]:
    for arch, (shape, served) in MODELS.items():
        model = build(arch, shape, CLASSES, [0.5] * shape[0], [0.25] * shape[0]).eval()
        clean, images = torch.rand(CLEAN_IMAGES, *shape), torch.rand(served, *shape)
        started = time.perf_counter()
        guarded = trojbench.guard(model, clean, torch.arange(CLEAN_IMAGES) % CLASSES)
        yield Timing(f"{arch}: fitting a guard", time.perf_counter() - started)
        for work, serve in (("plain", partial(outputs, model)), ("guarded", guarded)):
            started = time.perf_counter()
            serve(images)
            yield Timing(f"{arch}: {served} images, {work}", time.perf_counter() - started)
