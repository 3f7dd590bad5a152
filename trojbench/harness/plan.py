"""From an experiment to its zoo. Whatever can be refused is refused here, before any training."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import torch

from trojbench import registry
from trojbench.api.attack import Goal
from trojbench.data.cache import Data, is_cached, prepare
from trojbench.errors import InputError, UnsupportedError
from trojbench.failures import refusals_only
from trojbench.findings import make_suspect
from trojbench.harness import recipes
from trojbench.harness.backdoor import Backdoor
from trojbench.harness.blueprint import Blueprint
from trojbench.harness.choice import Choice, choose, name_of
from trojbench.harness.measure import Measure
from trojbench.harness.precision import Assign, in_one_precision
from trojbench.harness.pruning import Prune, filter_norms
from trojbench.harness.store import Store
from trojbench.harness.train import Train
from trojbench.harness.zoo import Member, Zoo, check_defenses, check_names, choose_defenses, describe_run
from trojbench.records import CLEAN, ModelRecord, Protocol
from trojbench.seeds import derive_seed
from trojbench.spec import Experiment

NOMINAL = "nominal"
"""The digest of a data set that only a dry run pretends to have."""


def plan(experiment: Experiment, store: Store, dry_run: bool = False, executor: str = "local") -> Zoo:
    attacks, defenses = _choose_attacks(experiment), choose_defenses(experiment)
    check_names(experiment, [*attacks, *defenses], ["attack", "recipe", "dataset"])
    goal = _goal(experiment, attacks)
    planner = _Planner(experiment, _data(experiment, store, dry_run), goal)
    members = in_one_precision(partial(planner.members, attacks), store, executor)
    victims = [member for member in members if member.record.poisoned]
    blueprint, recipe = planner.blueprint, planner.recipe
    if blueprint.data.digest != NOMINAL:
        _rehearse(experiment, blueprint, victims, defenses)

    rules = experiment.model_dump(include={"source", "target", "admit_acc", "admit_asr"}, exclude_defaults=True)
    protocol = Protocol(
        dataset=blueprint.data.name,
        data_digest=blueprint.data.digest,
        arch=blueprint.label,
        arch_digest=blueprint.code,
        training=recipe.training,
        goal=goal,
        recipe=recipe.model_dump(exclude={"training"}),
        rules=rules,
    )
    settings = {"attack": [attack.name for attack in attacks], "defense": [], "goal": goal, "models": experiment.models}
    settings |= experiment.model_dump(exclude={"name", "data_dir", "attack", "defense", "goal"}, exclude_defaults=True)
    name = " ".join(filter(None, [protocol.dataset, protocol.arch, protocol.training, goal, experiment.name]))
    run = describe_run("run", experiment, settings, [*attacks, *defenses])
    return Zoo(name, protocol, run, experiment, members, defenses, attacks)


def _choose_attacks(experiment: Experiment) -> list[Choice]:
    choices = []
    for wanted in experiment.attack:
        label = registry.label(name_of("attacks", wanted))
        parameters = experiment.parameters("attack") | experiment.parameters(label)
        choices.append(choose("attacks", wanted, recipes.attack_defaults(experiment, label), parameters))
    return choices


def _goal(experiment: Experiment, attacks: Sequence[Choice]) -> Goal:
    supported = {attack.label: attack.method().goals for attack in attacks}
    usual: Goal = "one-to-one" if all("one-to-one" in goals for goals in supported.values()) else "all-to-one"
    goal = experiment.goal or usual
    for label, goals in supported.items():
        if goal not in goals:
            raise UnsupportedError(f"{label} cannot aim at the goal {goal}, only at {' or '.join(goals)}.")
    for role, absent in (("source", goal != "one-to-one"), ("target", goal == "all-to-all")):
        if absent and getattr(experiment, role) is not None:
            raise InputError(f"{role} is set, but the goal {goal} has no {role} class.")
    return goal


def _data(experiment: Experiment, store: Store, dry_run: bool) -> Data:
    name, parameters = experiment.dataset, experiment.parameters("dataset")
    nominal = recipes.defaults(name).get("nominal")
    if dry_run and nominal and not experiment.data_dir and not is_cached(name, store.data, parameters):
        shape, classes = tuple(nominal["shape"]), nominal["classes"]
        sizes = {"train": nominal["train"], "test": nominal["test"]}
        return Data(
            name, Path(), NOMINAL, shape, classes, ("",) * classes, (0.5,) * shape[0], (0.25,) * shape[0], sizes
        )
    return prepare(name, experiment.data_dir, store.data, parameters)


class _Planner:
    def __init__(self, experiment: Experiment, data: Data, goal: Goal) -> None:
        self.experiment, self.data, self.goal = experiment, data, goal
        self.blueprint = Blueprint.of(experiment.arch, data)
        self.recipe = recipes.recipe_for(experiment, data, experiment.arch, experiment.training)
        self.surrogates = cache(self._surrogates)

    def members(self, attacks: Sequence[Choice], assign: Assign) -> list[Member]:
        seeds = self.experiment.seeds(self.experiment.models)
        surrogates = {attack: tuple(map(assign, self.surrogates(attack))) for attack in attacks}
        victims = [self._victim(attack, seed, surrogates[attack], assign) for attack in attacks for seed in seeds]
        return victims + self._controls(victims, assign)

    def _control(self, seed: int, tuned: bool, assign: Assign) -> Train:
        parent = assign(Train(self.blueprint, self.recipe, seed))
        return assign(Train(self.blueprint, self.recipe.fine_tuning(), seed, start=parent)) if tuned else parent

    def _surrogates(self, attack: Choice) -> tuple[Train, ...]:
        wanted = attack.method().surrogates()
        arch = wanted.arch or self.experiment.arch
        blueprint = Blueprint.of(arch, self.data)
        recipe = recipes.recipe_for(self.experiment, self.data, arch, wanted.training, wanted.epochs)
        seeds = [derive_seed("surrogate", self.experiment.seed, number) for number in range(wanted.models)]
        return tuple(Train(blueprint, recipe, seed) for seed in seeds)

    def _victim(self, attack: Choice, seed: int, surrogates: tuple[Train, ...], assign: Assign) -> Member:
        kind = attack.method().victim
        control = self._control(seed, kind == "fine-tuned", assign)
        backdoor = Backdoor(attack, self.data, self.goal, seed, self.experiment.source, self.experiment.target)
        start = None if kind == "scratch" else control.start or control
        model = assign(Train(self.blueprint, control.recipe, seed, backdoor, start, surrogates))
        record = _record(attack.label, seed, tuned=kind == "fine-tuned")
        prunings = [Prune(model, method) for method in self.experiment.pruning]
        return Member(record, model, Measure(model, control), prunings, trigger_from=model)

    def _controls(self, victims: Sequence[Member], assign: Assign) -> list[Member]:
        donors = {victim.record.seed: victim.model for victim in reversed(victims)}
        members = []
        for tuned in sorted({victim.record.tuned for victim in victims}):
            for seed in self.experiment.seeds(self.experiment.controls or self.experiment.models):
                model = self._control(seed, tuned, assign)
                donor = donors.get(seed, victims[seed % len(victims)].model)
                members.append(Member(_record(CLEAN, seed, tuned), model, Measure(model), trigger_from=donor))
        return members


def _record(attack: str, seed: int, tuned: bool) -> ModelRecord:
    poisoned = attack != CLEAN
    name = f"{attack}{'-tuned' if tuned and not poisoned else ''}-{seed:03d}"
    return ModelRecord(model=name, attack=attack, poisoned=poisoned, group=str(seed), seed=seed, tuned=tuned)


def _rehearse(experiment: Experiment, blueprint: Blueprint, victims: Sequence[Member], defenses: list[Choice]) -> None:
    """Build each backdoor, and show an untrained model to each defense."""
    data = blueprint.data
    images = data.split("train")[0][:2] / 255
    for victim in victims:
        assert isinstance(victim.model, Train) and victim.model.backdoor
        backdoor = victim.model.backdoor
        try:
            with refusals_only():
                task = backdoor.task()
                backdoor.chosen(task)
                if backdoor.seed == victims[0].record.seed and backdoor.stamp(task)(images).shape != images.shape:
                    raise InputError("its trigger changes the shape of the images")
        except InputError as error:
            raise type(error)(f"{backdoor.attack.label}: {error.args[0]}.") from None
    if defenses:
        probes, labels = data.split("probe")
        check_defenses(defenses, make_suspect(blueprint.build(), probes / 255, labels, seed=0))
    if experiment.pruning:
        with torch.no_grad():
            filter_norms(blueprint.build().eval(), images)
