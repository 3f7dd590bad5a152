"""Finding the experiments of a suite that differ only in a number, such as the poison rate."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trojbench.results.records import Records

NO_QUANTITIES = ("seed", "source", "target")


@dataclass(frozen=True)
class Sweep:
    settings: list[str]
    """The first is on the axis. Any others change in step with it, as a patch's height and width may."""
    values: dict[str, float]
    """By the name of the zoo, in ascending order."""
    fixed: dict[str, Any]
    """What sets these zoos apart from the others in the suite."""


def sweeps(zoos: Sequence[Records]) -> Iterator[Sweep]:
    given = {zoo.name: _settings(zoo) for zoo in zoos if zoo.runs}
    names = dict.fromkeys(name for settings in given.values() for name in settings)
    # Settings that divide the zoos alike change in step.
    in_step: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name in names:
        codes: dict[str, int] = {}
        division = tuple(codes.setdefault(json.dumps(each.get(name)), len(codes)) for each in given.values())
        if len(codes) > 1:
            in_step[division].append(name)
    varied = [name for together in in_step.values() for name in together]
    for together in in_step.values():
        others = [name for name in varied if name not in together]
        groups: dict[str, dict[str, float]] = defaultdict(dict)
        for zoo, settings in given.items():
            if all(isinstance(settings.get(name), float) and name not in NO_QUANTITIES for name in together):
                groups[json.dumps({name: settings.get(name) for name in others})][zoo] = settings[together[0]]
        for fixed, values in groups.items():
            if len(set(values.values())) > 1:
                yield Sweep(together, dict(sorted(values.items(), key=lambda item: item[1])), json.loads(fixed))


def _settings(zoo: Records) -> dict[str, Any]:
    settings = zoo.runs[0].settings
    flat = zoo.protocol.model_dump(include={"dataset", "arch", "training", "goal"}) | settings | settings.get("set", {})
    return {name: _number(value) for name, value in flat.items() if name != "set"}


def _number(value: Any) -> Any:
    """The value as a float if it is a number, which from the command line comes as text."""
    try:
        return float(value) if not isinstance(value, bool) and math.isfinite(float(value)) else value
    except TypeError, ValueError:
        return value
