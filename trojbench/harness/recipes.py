"""Each data set's defaults for training and for the attacks."""

import math
from fnmatch import fnmatch
from functools import cache
from typing import Any

from trojbench.data.cache import Data
from trojbench.errors import InputError, validated
from trojbench.spec import Experiment
from trojbench.suites import CONFIGS, read_settings
from trojbench.training.recipe import Recipe

FEWEST_STEPS = 300
"""A small folder gets more epochs, unless the user sets them."""
GREY_PGD_RADIUS = 0.1


@cache
def defaults(dataset: str) -> dict[str, Any]:
    """The recipe file of a registered data set; empty for any other."""
    path = {path.stem: path for path in (CONFIGS / "recipes").glob("*.yaml")}.get(dataset.lower())
    return read_settings(path) if path else {}


def recipe_for(experiment: Experiment, data: Data, arch: str, training: str, epochs: int | None = None) -> Recipe:
    if "training" in experiment.parameters("recipe"):
        raise InputError("Choose the training mode with --training, not recipe.training.")
    own = defaults(experiment.dataset)
    values: dict[str, Any] = {"pgd_radius": GREY_PGD_RADIUS} if data.shape[0] == 1 else {}
    values |= own.get("recipe", {})
    for source in (defaults("any"), own):
        for pattern, changes in source.get("archs", {}).items():
            values |= changes if fnmatch(arch, pattern) else {}
    if "epochs" not in values:
        usual = Recipe(**values)
        values["epochs"] = max(usual.epochs, math.ceil(FEWEST_STEPS / usual.steps_per_epoch(data.sizes["train"])))
    values |= experiment.parameters("recipe") | {"training": training}
    if epochs := epochs or experiment.epochs:
        values["epochs"] = epochs
    return validated(Recipe, values, prefix="recipe.")


def attack_defaults(experiment: Experiment, attack: str) -> dict[str, Any]:
    return defaults(experiment.dataset).get("attacks", {}).get(attack, {})
