"""Finds the class scores in a network's output, which may be a tuple, a dict or an object with `.logits`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trojbench.toolkit.tracing import trace, watch

Key = int | str | None


class Scores(nn.Module):
    """Returns only a network's class scores, as float32."""

    def __init__(self, network: nn.Module, key: Key) -> None:
        super().__init__()
        self.network = network
        self.key = key

    def forward(self, images: Tensor) -> Tensor:
        return select_scores(self.network(images), self.key).float()


def select_scores(output: Any, key: Key) -> Any:
    # Some networks return a bare tensor in eval mode and more in training mode.
    if isinstance(output, Tensor):
        return output
    return getattr(output, "logits", output) if key is None else output[key]


def find_scores(network: nn.Module, images: Tensor, classes: int | None = None) -> Key:
    """The index or key of the class scores in the network's output. None if they need none, or are not there."""
    with watch([network], lambda call: call.output) as outputs:
        calls = trace(network, images)
    output = outputs[-1]
    if hasattr(output, "logits") or not isinstance(output, Mapping | tuple | list):
        return None
    parts = output.items() if isinstance(output, Mapping) else enumerate(output)
    rows = {key: part for key, part in parts if isinstance(part, Tensor) and part.ndim == 2 and part.shape[1] > 1}
    linear = [call for call in calls if isinstance(call.module, nn.Linear)]

    def rank(key: Key) -> tuple[int, ...]:
        is_features = any(call.input is rows[key] for call in linear)
        is_from_linear = any(call.output is rows[key] for call in linear)
        width = rows[key].shape[1]
        return key != "logits", width != classes, is_features, not is_from_linear, width

    return min(rows, key=rank, default=None)
