"""Choices that depend on the processor: precision and memory layout."""

from typing import Literal

import torch
from torch import nn

Precision = Literal["float32", "bf16"]

SMALL_MODEL_WEIGHTS = 150_000


def is_small(model: nn.Module) -> bool:
    """Small models gain nothing from bf16 or a second thread."""
    return sum(parameter.numel() for parameter in model.parameters()) < SMALL_MODEL_WEIGHTS


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def prefers_bf16(model: nn.Module, device: torch.device) -> bool:
    return not is_small(model) and has_bf16(device)


def in_bf16(device: torch.device, enabled: bool, cache_casts: bool = False) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=cache_casts)


def fast_kernels(model: nn.Module, device: torch.device) -> torch.autocast:
    """The context in which to run the model, where speed counts for more than the last digits."""
    return in_bf16(device, prefers_bf16(model, device))


def use_fastest_layout(model: nn.Module, sample: torch.Tensor) -> torch.memory_format:
    """Make the model channels-last, unless it calls `view` on a feature map. Returns the layout for its input."""
    was_training, layout = model.training, torch.channels_last
    try:
        with torch.no_grad():
            model.eval().to(memory_format=layout)(sample.contiguous(memory_format=layout))  # type: ignore[call-overload]
    except RuntimeError:
        layout = torch.contiguous_format
        model.to(memory_format=layout)  # type: ignore[call-overload]
    model.train(was_training)
    return layout
