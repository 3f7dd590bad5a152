"""The devices of this machine, and what a result was computed with."""

import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch


def default_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("trojbench", "torch", "lightning", "timm", "scikit-learn")}


@cache
def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
