"""The base of every plugin."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Frozen, validated settings. A docstring under a field is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )


class Method(Settings):
    """An attack, defense or data set. Its fields are its parameters and part of its cache key."""

    version: ClassVar[int] = 1
    """Raise it when the method's results change, so that stored ones are not reused."""
    citation: ClassVar[str] = ""
