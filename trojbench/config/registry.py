"""Finding plugins by name. Nothing is imported until it is chosen."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module, util
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from trojbench.api.errors import InputError, unknown_name, validated
from trojbench.runtime.failures import exits_as_errors

KINDS = {
    "attacks": ("Attack",),
    "defenses": ("Defense", "Repair", "InputFilter", "DataFilter", "RobustTraining"),
    "datasets": ("Dataset",),
}
"""The base classes of each entry-point group."""


@cache
def _claims(kind: str) -> dict[str, list[EntryPoint]]:
    claims: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=f"trojbench.{kind}"):
        claims.setdefault(entry.name.lower(), []).append(entry)
    return claims


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def names(kind: str) -> list[str]:
    return sorted(_claims(kind))


def canonical(name: str) -> str:
    """The registered name that `name` is another name for; otherwise `name` itself."""
    if any(name.lower() in _claims(kind) for kind in KINDS):
        return name
    found = (registered_as(kind, alias.value) for alias in _claims("aliases").get(name.lower(), []) for kind in KINDS)
    return next(filter(None, found), name)


def aliases(name: str) -> list[str]:
    return [alias for alias in names("aliases") if canonical(alias) == name != alias]


def literals(kind: str, name: str) -> dict[str, Any]:
    """The constants in a registered class's own body, read from its source: importing it would take seconds."""
    entry = _claims(kind)[name][0]
    try:
        with exits_as_errors():
            tree = ast.parse(Path(util.find_spec(entry.module).origin).read_bytes())  # type: ignore[union-attr,arg-type]
    except Exception:  # One broken plugin must not hide the others.
        return {}
    lines = [
        line for node in tree.body if getattr(node, "name", None) == entry.attr for line in ast.iter_child_nodes(node)
    ]
    assigned: list[tuple[ast.expr, ast.expr | None]] = [
        (line.targets[0] if isinstance(line, ast.Assign) else line.target, line.value)
        for line in lines
        if isinstance(line, ast.Assign | ast.AnnAssign)
    ]
    return {ast.unparse(target): value.value for target, value in assigned if isinstance(value, ast.Constant)}


def is_reference(name: str) -> bool:
    """Whether `name` is `module:attribute` or `file.py:attribute`, and not a registered name."""
    return ":" in name and name.rpartition(":")[2].isidentifier()


def label(name: str) -> str:
    """What tables and `--set` call a method: its registered name, or its class name if it is unpackaged."""
    return name.rpartition(":")[2] if is_reference(name) else canonical(name).lower()


def load(kind: str, name: str) -> Any:
    """The plugin's class."""
    found = import_object(name) if is_reference(name) else _load_registered(kind, name)
    return checked(kind, found, name) if kind in KINDS else found


def checked(kind: str, found: Any, name: str) -> Any:
    kind_of_class(found, name, [kind])
    if inspect.isabstract(found):
        raise InputError(f"{name} does not define {', '.join(sorted(vars(found)['__abstractmethods__']))}.")
    return found


def registered_as(kind: str, reference: str) -> str | None:
    return next((name for name, entries in _claims(kind).items() if entries[0].value == reference), None)


def _load_registered(kind: str, name: str) -> Any:
    singular = "analysis" if kind == "analyses" else kind.removesuffix("s")
    entries = _claims(kind).get(label(name))
    if not entries:
        raise unknown_name(singular, name, names(kind))
    if len(entries) > 1:
        rivals = " and ".join(f"{_package(entry)} ({entry.value})" for entry in entries)
        raise InputError(f"The {singular} {name!r} is claimed by both {rivals}. Choose one as module:Class.")
    try:
        with exits_as_errors():
            return entries[0].load()
    except Exception as error:
        package = _package(entries[0])
        raise InputError(f"The {singular} {name!r} of the package {package} fails to import: {error!r}") from error


def create(kind: str, name: str, params: Mapping[str, Any] | None = None) -> Any:
    """The plugin with these parameters."""
    return validated(load(kind, name), params or {}, prefix=f"{label(name)}.")


def import_object(reference: str) -> Any:
    """What `module:attribute` or `file.py:attribute` names. This runs code, so only the user may supply it."""
    source, _, attribute = reference.rpartition(":")
    module = _import(source)
    if not hasattr(module, attribute):
        raise unknown_name(f"name in {source}:", attribute, (name for name in vars(module) if name[0] != "_"))
    return getattr(module, attribute)


def _import(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    if source.endswith(".py") and not path.is_file():
        raise InputError(f"The file {source} does not exist.")
    try:
        with exits_as_errors():
            return _import_file(path, _digest(path)) if source.endswith(".py") else import_module(source)
    except Exception as error:
        raise InputError(f"{source} fails to import: {error!r}") from error


@cache
def _import_file(path: Path, digest: str) -> ModuleType:
    spec = util.spec_from_file_location(f"{path.stem}_{digest}", path)
    assert spec
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    # Appended, so that the file finds its neighbours but cannot shadow an installed package.
    sys.path.append(str(path.parent))
    # Compiled afresh: cached bytecode misses an edit of the same length within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def source_digest(reference: str) -> str | None:
    """Identifies unpackaged code, which has no release to tell when it changed. None for a registered name."""
    if not is_reference(reference):
        return None
    digests = sorted(map(_digest_as_loaded, _own_modules(_import(reference.rpartition(":")[0]))))
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def _own_modules(first: ModuleType) -> list[ModuleType]:
    """A module, and whatever it imports from its own folder or package."""
    if not getattr(first, "__file__", None):
        return []
    depth = len(first.__package__.split(".")) if first.__package__ else 0
    home = Path(str(first.__file__)).parents[depth]
    found = [first]
    for module in found:
        for value in list(vars(module).values()):
            used = inspect.getmodule(value) if inspect.ismodule(value) or callable(value) else None
            file = Path(getattr(used, "__file__", None) or "/")
            installed = "site-packages" in file.parts or getattr(used, "__name__", "").startswith("trojbench.")
            if used and used not in found and file.is_relative_to(home) and not installed:
                found.append(used)
    return found


def _digest_as_loaded(module: ModuleType) -> str:
    """In a notebook the file may be newer than the code that runs, whose results must not go under its key."""
    digest = _digest(Path(str(module.__file__)))
    spec, loaded = vars(module).get("__trojbench_source__", (None, None))
    if loaded and spec is module.__spec__ and loaded != digest:
        raise InputError(f"{module.__file__} was edited after it was imported. Reload it, or restart Python.")
    vars(module)["__trojbench_source__"] = module.__spec__, digest
    return digest


def portable(name: str) -> str:
    """`name` in a form that means the same from any working folder."""
    source, _, attribute = name.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{attribute}" if source.endswith(".py") else name


def kind_of(name: str) -> str:
    """Whether `name` is one of the attacks, defenses or datasets."""
    if is_reference(name):
        return kind_of_class(import_object(name), name)
    for kind in KINDS:
        if label(name) in _claims(kind):
            return kind
    raise unknown_name("method", name, (known for kind in KINDS for known in names(kind)))


def kind_of_class(found: Any, name: str, kinds: Iterable[str] = KINDS) -> str:
    bases = {base: kind for kind in kinds for base in KINDS[kind]}
    for base, kind in bases.items():
        if isinstance(found, type) and issubclass(found, getattr(import_module("trojbench"), base)):
            return kind
    raise InputError(f"{name} is not a subclass of trojbench.{' or '.join(bases)}.")
