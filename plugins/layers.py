"""Reading a model's inner activations without leaving hooks behind."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from trojbench import UnsupportedError


def weighted_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]


def last_layer(model: nn.Module) -> nn.Module:
    layers = weighted_layers(model)
    if not layers:
        raise UnsupportedError("the model has no Conv2d or Linear layer to read")
    return layers[-1]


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


def logits_and_features(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the penultimate features, which are the last layer's input."""
    with watch_inputs([last_layer(model)], lambda features: features.flatten(1)) as seen:
        logits = model(images)
    return logits, seen[-1].float()
