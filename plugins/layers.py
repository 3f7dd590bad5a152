"""Reading a model's inner activations without leaving hooks behind."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trojbench import UnsupportedError


def weighted_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]


@contextmanager
def watch_inputs(layers: Iterable[nn.Module], reduce: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Collect `reduce(input)` of each layer, in the order in which the layers run."""
    seen: list[Tensor] = []

    def collect(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        seen.append(reduce(inputs[0]))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(collect))
        yield seen


@contextmanager
def watch_channels(layers: Iterable[nn.Module]) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Collect, for each call of each layer, its input channels averaged over positions or tokens."""
    seen: dict[nn.Module, list[Tensor]] = {}

    def collect(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        values = inputs[0].movedim(-3, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        means = values.unsqueeze(1).mean(tuple(range(1, values.ndim)), dtype=torch.float32)
        seen.setdefault(layer, []).append(means)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(collect))
        yield seen


class Head(NamedTuple):
    logits: Tensor
    features: Tensor
    """The penultimate features: the input of `layer`."""
    layer: nn.Module
    """The last Conv2d or Linear layer to run, which need not be the last one declared."""


def run_to_head(model: nn.Module, images: Tensor) -> Head:
    last: list[tuple[nn.Module, Tensor]] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        last[:] = [(layer, inputs[0])]

    with ExitStack() as hooks:
        for layer in weighted_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        logits = model(images)
    if not last:
        raise UnsupportedError("the model has no Conv2d or Linear layer to read")
    return Head(logits, last[0][1].flatten(1).float(), last[0][0])
