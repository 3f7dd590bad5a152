"""An architecture on a data set."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from trojbench import hardware, registry
from trojbench.data.cache import Data
from trojbench.errors import InputError
from trojbench.models.architectures import build, is_builtin


@dataclass(frozen=True)
class Blueprint:
    arch: str
    code: str | None
    """The digest of the user's factory; None for a built-in or timm architecture."""
    data: Data
    small: bool

    @classmethod
    def of(cls, arch: str, data: Data) -> Self:
        if "." in arch and is_builtin(arch):
            raise InputError(
                f"{arch} names pretrained weights, but models are trained from scratch. "
                f"Give the architecture alone: {arch.partition('.')[0]}."
            )
        model = build(arch, data.shape, data.classes, data.mean, data.std)
        return cls(registry.portable(arch), registry.source_digest(arch), data, hardware.is_small(model))

    @property
    def label(self) -> str:
        return registry.label(self.arch)

    def settings(self) -> dict[str, Any]:
        return {"arch": self.label, "code": self.code, "data": self.data.digest}

    def build(self) -> nn.Module:
        return build(self.arch, self.data.shape, self.data.classes, self.data.mean, self.data.std)
