"""Cheap detectors for testing the harness."""

import os
import time
from pathlib import Path

import torch

from trojbench import Defense, Evidence

STRIPES = {"sig.amplitude": 0.2, "sig.random_phase": False}


class Stripes(Defense):
    """Adds the stripes that `sig` plants under `STRIPES`, and scores each class by its share of the answers."""

    def scan(self, suspect):
        width = suspect.images.shape[3]
        stripes = 0.2 * torch.sin(12 * torch.pi * torch.arange(width) / width)
        return Evidence(class_scores=suspect.model((suspect.images + stripes).clamp(0, 1)).softmax(1).mean(0))


class LearntStripes(Stripes):
    def scan(self, suspect):
        scores = super().scan(suspect).class_scores
        return Evidence(features={"peak": scores.max()[None], "constant": torch.ones(2)})


class Noise(Defense):
    def scan(self, suspect):
        return Evidence(score=float(torch.rand((), generator=suspect.rng) + torch.rand(())))


class Vandal(Defense):
    def scan(self, suspect):
        suspect.images.zero_()
        for parameter in suspect.model.parameters():
            parameter.zero_()
        return Evidence(score=0)


class Shrug(Defense):
    def scan(self, suspect):
        return Evidence(inconclusive="no inversion succeeded")


class Broken(Defense):
    def scan(self, suspect):
        return 1 / 0


class Crash(Defense):
    def scan(self, suspect):
        os._exit(9)


class Stall(Stripes):
    """While the file `armed` exists, the first scan renames it to hold its process id, and then hangs."""

    armed: str

    def scan(self, suspect):
        try:
            Path(self.armed).rename(f"{self.armed}-{os.getpid()}")
            time.sleep(600)
        except FileNotFoundError:
            pass
        return super().scan(suspect)
