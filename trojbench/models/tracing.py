"""Watching tensors flow through a model, which works where symbolic tracing does not."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Call(NamedTuple):
    module: nn.Module
    source: Any
    """Its first input."""
    output: Tensor


def trace(model: nn.Module, images: Tensor) -> list[Call]:
    """Each call of a module that gives a tensor, in the order in which they end."""
    calls = []

    def record(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append(Call(module, inputs[0] if inputs else None, output))

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(record))
        model(images)
    return calls
