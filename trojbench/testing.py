"""Conformance checks for plugins: `trojbench check NAME`, or `assert_conforms(plugin)` in pytest."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trojbench.api.defense import Suspect
from trojbench.api.errors import UnsupportedError
from trojbench.config import registry
from trojbench.config.methods import choose, name_of
from trojbench.data.cache import prepare
from trojbench.runtime.failures import exits_as_errors
from trojbench.toolkit.seeds import seed_globals
from trojbench.workflows.checks.attacks import check_attack
from trojbench.workflows.checks.common import ConformanceError, require, same, toy_suspect
from trojbench.workflows.kinds import kind_of

__all__ = ["ConformanceError", "assert_conforms", "check_plugin"]

SHAPES = ((1, 16, 16), (3, 12, 20))


def assert_conforms(plugin: Any) -> list[str]:
    """Takes a name, class or instance. Raises `ConformanceError`, or returns the checks that passed."""
    return list(check_plugin(plugin))


def check_plugin(plugin: Any, data_dir: Path | None = None) -> Iterator[str]:
    if isinstance(plugin, str):
        kind = registry.kind_of(plugin)
    else:
        kind = registry.kind_of_class(plugin if isinstance(plugin, type) else type(plugin), repr(plugin))
    if kind == "datasets":
        yield from _check_dataset(name_of(kind, plugin), data_dir)
        return
    supported = False
    for shape, training in zip(SHAPES, ("standard", "pgd"), strict=True):
        size = "x".join(map(str, shape))
        try:
            with _blaming(f"on {size} images"):
                checks = check_attack(plugin, shape, training) if kind == "attacks" else _check_defense(plugin, shape)
                yield from (f"{size}: {check}" for check in checks)
            supported = True
        except UnsupportedError as error:
            yield f"{size}: says why not ({error})"
    require(supported, "it supports none of the test models")


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        with exits_as_errors():
            yield
    except UnsupportedError:
        raise
    except Exception as error:
        reason = error if isinstance(error, ConformanceError) else f"{type(error).__name__}: {error}"
        raise ConformanceError(f"{place}, {reason}") from error


def _state(suspect: Suspect) -> dict[str, Any]:
    modules = list(suspect.model.modules())
    hooks = [len(hooks) for module in modules for name, hooks in vars(module).items() if name.endswith("_hooks")]
    return {
        "weights or buffers": copy.deepcopy(dict(suspect.model.state_dict())),
        "mode": [module.training for module in modules] + [p.requires_grad for p in suspect.model.parameters()],
        "hooks": hooks,
        "images": suspect.images.clone(),
    }


def _check_defense(plugin: Any, shape: tuple[int, int, int]) -> Iterator[str]:
    defense = choose("defenses", plugin, {}, {}).method()
    suspect = toy_suspect(shape, 0)
    before = _state(suspect)
    defense.check(suspect)
    kind = kind_of(type(defense))
    seed_globals("check")
    first = kind.answer(defense, suspect)
    yield f"gives a well-formed result for its kind, {kind.name}"
    for name, value in _state(suspect).items():
        require(same(before[name], value), f"it changes the suspect's {name}")
    yield "leaves the model and images untouched"
    fresh = toy_suspect(shape, 0)
    seed_globals("check")
    require(same(first, kind.answer(defense, fresh)), "two runs differ: draw from the `rng` that it is given")
    yield "is deterministic"


def _check_dataset(name: str, data_dir: Path | None) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second, _blaming("on loading"):
        data = prepare(name, data_dir, Path(first))
        yield f"loads {data.sizes['train']} training images of {data.classes} classes"
        require(prepare(name, data_dir, Path(second)).digest == data.digest, "two loads give different images")
        yield "is deterministic"
