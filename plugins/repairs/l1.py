"""Pruning filters by their L1 norm."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import nn

from trojbench import Repair, Suspect, UnsupportedError
from trojbench_plugins.components.pruning import convolutions, survivors


class LayerPruning(Repair):
    """Zeroes the filters of least L1 norm in each convolution."""

    title = "Layer-wise L1, pruning of the smallest filters in each layer"
    citation = "Li, Kadav, Durdanovic, Samet and Graf, Pruning Filters for Efficient ConvNets, ICLR 2017"
    by_layer: ClassVar[bool] = True

    ratio: float = Field(0.3, ge=0, lt=1)
    """The share of the filters to prune."""

    def check(self, suspect: Suspect) -> None:
        if not any(isinstance(layer, nn.Conv2d) for layer in suspect.model.modules()):
            raise UnsupportedError("pruning needs a model with convolutions")

    @torch.no_grad()
    def repair(self, suspect: Suspect) -> nn.Module:
        layers = convolutions(suspect)
        merits = [conv.weight.abs().sum((1, 2, 3)) for conv in layers]
        for (conv, norm), kept in zip(layers.items(), survivors(merits, self.ratio, self.by_layer), strict=True):
            for values in conv.parameters():
                values[~kept] = 0
            # A BatchNorm would turn the zeros into a constant.
            for shift in (norm.running_mean, norm.bias) if norm else ():
                if shift is not None:
                    shift[~kept] = 0
        return suspect.model


class GlobalPruning(LayerPruning):
    """Zeroes the filters of least L1 norm over all convolutions."""

    title = "Global L1, pruning of the smallest filters over all layers"
    citation = "Li, Kadav, Durdanovic, Samet and Graf, Pruning Filters for Efficient ConvNets, ICLR 2017"
    by_layer = False
