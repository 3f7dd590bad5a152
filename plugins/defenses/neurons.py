"""Reading and overwriting the neurons that feed a layer. A neuron is a channel, over all its positions."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trojbench import Suspect, UnsupportedError
from trojbench_plugins.defenses.network import GradientDefense, Network
from trojbench_plugins.layers import watch_inputs, weighted_layers


class NeuronDefense(GradientDefense):
    """A detector that also reads the model's inner neurons."""

    def check(self, suspect: Suspect) -> None:
        if not layers_in_order(Network(suspect, tuned=False), suspect.images[:2]):
            raise UnsupportedError("the model has no Conv2d or Linear layer whose input can be read")
        super().check(suspect)


def layers_in_order(network: Network, images: Tensor) -> list[nn.Module]:
    """The Conv2d and Linear layers that run once, on one row for each image, in the order in which they run."""
    ran: list[nn.Module] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if len(inputs[0]) == len(images):
            ran.append(layer)

    with ExitStack() as hooks, torch.no_grad():
        for layer in weighted_layers(network.model):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        network(images)
    return [layer for layer in ran if ran.count(layer) == 1]


def read_neurons(
    network: Network, layers: Sequence[nn.Module], images: Tensor
) -> tuple[Tensor, dict[nn.Module, Tensor]]:
    """The logits, and for each layer its neurons' means over positions. Both keep the images' leading dimensions."""
    with ExitStack() as hooks:
        seen = [hooks.enter_context(watch_inputs([layer], lambda inputs: inputs)) for layer in layers]
        logits = network(images)
    means = {}
    for layer, (inputs,) in zip(layers, seen, strict=True):
        neurons = _neurons_second(layer, inputs)
        means[layer] = neurons.reshape(*images.shape[:-3], neurons.shape[1], -1).float().mean(-1)
    return logits, means


@contextmanager
def overwritten(layer: nn.Module, neurons: Tensor, level: Tensor) -> Iterator[None]:
    """Hold one neuron for each image at `level`."""

    def overwrite(_: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        changed = inputs[0].clone()
        _neurons_second(layer, changed)[torch.arange(len(changed)), neurons] = level.to(changed.dtype)
        return changed

    with layer.register_forward_pre_hook(overwrite):
        yield


def _neurons_second(layer: nn.Module, inputs: Tensor) -> Tensor:
    return inputs if isinstance(layer, nn.Conv2d) else inputs.movedim(-1, 1)
