"""A faster route, on the CPU in bf16, to the convolutions in a network's last stages."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

SMALL_MAP_PIXELS = 64
WIDE_CHANNELS = 128
LONG_BATCH = 8


class BatchAsWidth(TorchFunctionMode):
    """Runs a convolution on small maps as a 3-D one, with the batch for its last axis.

    The kernels work along that axis, which is then long, and skip the padding in the other two.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        match args:
            case (maps, weight, bias, (down, across), (int(), int()) as padding, (1, 1), 1) if (
                function is torch.conv2d
                and any(padding)
                and maps.is_contiguous(memory_format=torch.channels_last)
                and len(maps) >= LONG_BATCH
                and maps.shape[1] >= WIDE_CHANNELS
                and maps.shape[2:].numel() <= SMALL_MAP_PIXELS * down * across
            ):
                volume = maps.movedim(0, 3)[None].contiguous(memory_format=torch.channels_last_3d)
                result = functional.conv3d(volume, weight[..., None], bias, (down, across, 1), (*padding, 0))
                return result.squeeze(0).movedim(3, 0).contiguous(memory_format=torch.channels_last)
        return function(*args, **(kwargs or {}))
