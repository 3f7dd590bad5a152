"""Fitting a trained network to another data set's images and classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from trojbench.api.errors import UnsupportedError
from trojbench.toolkit.pictures import Shape
from trojbench.toolkit.tracing import run_to_head


class Resize(nn.Module):
    """Scales images to a shape, and turns grey into colour or colour into grey."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, images: Tensor) -> Tensor:
        images = images.mean(1, keepdim=True) if self.shape[0] == 1 else images.expand(-1, 3, -1, -1)
        return functional.interpolate(images, self.shape[1:], mode="bilinear")


def free_onnx_weights(network: nn.Module) -> None:
    """The ONNX importer holds the weights of operators such as MatMul and Add as buffers, which would never train."""
    for module in network.modules():
        for name, values in list(module.named_buffers(recurse=False)):
            if name.startswith("_initializer_") and values.is_floating_point() and values.numel() > 1:
                setattr(module, name, nn.Parameter(values))


def replace_head(network: nn.Module, shape: Shape, had: int, classes: int, kept: Sequence[int] | None) -> None:
    """Give the last layer `classes` outputs in place of `had`: those at the indices `kept`, or else new ones."""
    if kept == tuple(range(had)):
        return
    with torch.no_grad():
        head = run_to_head(network, torch.zeros(2, *shape)).layer
    assert isinstance(head, nn.Linear | nn.Conv2d)
    if len(head.weight) != had:
        raise UnsupportedError(f"the parent's last layer does not give its {had} classes, so it cannot be replaced")
    for name, values in list(head.named_parameters()):
        setattr(head, name, nn.Parameter(values.detach()[list(kept or [0] * classes)]))
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", classes)
    if kept is None:
        head.reset_parameters()
