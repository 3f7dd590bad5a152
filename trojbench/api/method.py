"""The base of every plugin."""

from typing import Any, ClassVar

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
    builds_on: ClassVar[tuple[type[Method], ...]] = ()
    """The methods whose code this one calls. A new version of one renews this one's results. Base classes count too."""
    title: ClassVar[str] = ""
    """Its name in papers, as "Short name" or "Short name, explanation in lower case". Tables print the short name.
    `trojbench list` shows it if it is written in the class itself, as plain text."""
    citation: ClassVar[str] = ""
    """The paper that it comes from, ending with the year."""


def identity(method: Method) -> dict[str, Any]:
    """The method's version, its parameters and the versions of what it builds on, as JSON values.

    Whatever is measured with a method, such as a threshold, should be saved with this and used only while the two are
    equal. A method that calls another names it, as in `builds_on = (NeuralCleanse,)`.
    """
    own = {"version": method.version, "parameters": method.model_dump(mode="json")}
    versions = versions_built_on(type(method))
    return own | {"builds_on": versions} if versions else own


def versions_built_on(code: Any) -> dict[str, int]:
    """By class name, for a method's class or an analysis function, however indirectly it builds on them.

    First versions are left out, so that naming a method in `builds_on` does not by itself renew any result.
    """
    found = [code]
    for user in found:
        bases = [base for base in getattr(user, "__bases__", ()) if issubclass(base, Method)]
        found += [used for used in (*bases, *getattr(user, "builds_on", ())) if used not in found]
    # A version that it inherits is already its own.
    owner = next((base for base in getattr(code, "__mro__", ()) if "version" in vars(base)), None)
    versions = {used.__name__: vars(used).get("version", 1) for used in found[1:] if used is not owner}
    return {name: version for name, version in versions.items() if version != 1}
