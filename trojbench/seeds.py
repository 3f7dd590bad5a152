"""Independent random streams, each named by what it is for."""

import hashlib
import json
import random
from typing import Any

import numpy as np
import torch


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def derive_seed(*purpose: Any) -> int:
    return int(digest(purpose)[:15], 16)


def generator(*purpose: Any) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*purpose))


def seed_globals(*purpose: Any) -> None:
    """For code that draws from the global generators, such as weight initialisers and dropout."""
    seed = derive_seed(*purpose)
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
