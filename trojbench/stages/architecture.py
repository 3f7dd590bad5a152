"""A network on a data set, built from its name."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from trojbench.api.errors import InputError
from trojbench.config import registry
from trojbench.data.cache import Data
from trojbench.models.architectures import build, is_builtin
from trojbench.toolkit import kernels


@dataclass(frozen=True)
class Architecture:
    name: str
    code: str | None
    """The digest of the user's factory; None for a built-in or timm architecture."""
    data: Data
    small: bool

    @classmethod
    def of(cls, name: str, data: Data) -> Self:
        if "." in name and is_builtin(name):
            raise InputError(
                f"{name} names pretrained weights. To start from them, give --init hf-hub:timm/{name}. "
                f"To train from scratch, give the architecture alone: {name.partition('.')[0]}."
            )
        model = build(name, data.shape, data.classes, data.mean, data.std)
        return cls(registry.portable(name), registry.source_digest(name), data, kernels.is_small(model))

    @property
    def label(self) -> str:
        return registry.label(self.name)

    @property
    def builtin(self) -> bool:
        """Whether its forward pass is known to suit CUDA graphs and the CPU's fast path."""
        return is_builtin(self.name)

    def settings(self) -> dict[str, Any]:
        return {"arch": self.label, "code": self.code, "data": self.data.digest}

    def build(self) -> nn.Module:
        return build(self.name, self.data.shape, self.data.classes, self.data.mean, self.data.std)
