"""Choosing among a suspect's clean images."""

import torch
from torch import Tensor

from trojbench import Suspect
from trojbench.toolkit.labels import rank_in_class


def spread_sample(suspect: Suspect, count: int) -> Tensor:
    """Indices of up to `count` random images, with a second of any class only once every class has one."""
    shuffled = torch.randperm(len(suspect.labels), generator=suspect.rng)
    turns = torch.from_numpy(rank_in_class(suspect.labels.cpu()[shuffled].numpy()))
    return shuffled[turns.argsort(stable=True)[:count]].to(suspect.device)
