"""Changes a library's network into a well-known variant of it, where the names of a file's tensors call for that."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import nn

AUXILIARY_HEADS = ("aux1", "aux2", "AuxLogits")


def follow_names(network: Any, names: Iterable[str]) -> None:
    saved = {part for name in names for part in name.split(".")}
    # GoogLeNet and Inception-v3 use these heads in training alone, and are often built without them.
    if getattr(network, "aux_logits", None) is True:
        for head in AUXILIARY_HEADS:
            if head not in saved and hasattr(network, head):
                setattr(network, head, None)
    library = type(network).__module__
    # TrojanZoo's `_comp` models.
    if library == "timm.models.densenet" and {"classifier", "fc"} <= saved and "norm0" not in saved:
        network.features.norm0 = nn.Identity()
    if library == "timm.models.vgg" and {"classifier", "fc3"} <= saved and isinstance(network.pre_logits, nn.Identity):
        width, classes = network.head.fc.in_features, network.head.fc.out_features
        hidden = {"fc1": nn.Linear(width, width), "relu1": nn.ReLU(), "fc2": nn.Linear(width, width)}
        network.head.fc = nn.Sequential(OrderedDict(hidden, relu2=nn.ReLU(), fc3=nn.Linear(width, classes)))
        for layer in network.features:
            if isinstance(layer, nn.MaxPool2d):
                layer.ceil_mode = False
