"""A planned zoo: its models with their ground truth, and what is to be done with them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trojbench import provenance, registry
from trojbench.api.defense import Suspect, ZooDefense
from trojbench.errors import InputError, unknown_name
from trojbench.failures import refusals_only
from trojbench.harness.analysis import Analysis, Exhibit
from trojbench.harness.choice import Choice, choose, name_of
from trojbench.harness.detect import Scan
from trojbench.harness.job import Job, ModelJob
from trojbench.records import ModelRecord, Protocol, Records, Run
from trojbench.spec import Inspection


@dataclass(frozen=True)
class Member:
    record: ModelRecord
    """What is known before any job runs."""
    model: ModelJob
    measure: Job
    prunings: Sequence[Job] = ()
    trigger_from: ModelJob | None = None
    """The model whose true trigger an analysis shows to this one."""


@dataclass(frozen=True)
class Zoo:
    name: str
    protocol: Protocol
    run: Run
    inspection: Inspection
    members: list[Member]
    defenses: list[Choice]
    attacks: list[Choice] = field(default_factory=list)

    @cached_property
    def scans(self) -> dict[str, list[Job]]:
        """For each defense, what it reads of each member: a scan, or for a `ZooDefense` the model itself."""
        return {
            defense.label: [member.model for member in self.members]
            if isinstance(defense.method(), ZooDefense)
            else [Scan(member.model, defense, self.inspection.seed) for member in self.members]
            for defense in self.defenses
        }

    def jobs(self) -> list[Job]:
        """All but those that depend on which models are admitted."""
        own = [job for member in self.members for job in (member.measure, *member.prunings)]
        return own + [job for jobs in self.scans.values() for job in jobs]

    def analyses(self, records: Records) -> list[Analysis]:
        pairs = zip(self.members, records.models, strict=True)
        exhibits = tuple(Exhibit(r.model, r.poisoned, m.model, m.trigger_from) for m, r in pairs if r.admitted)
        return [Analysis(name, exhibits, self.inspection.seed) for name in self.inspection.analysis if exhibits]

    def blank_records(self) -> Records:
        methods = {
            choice.label: choice.identity | {"changed": choice.changed} for choice in (*self.attacks, *self.defenses)
        }
        models = [member.record.model_copy(deep=True) for member in self.members]
        return Records(name=self.name, protocol=self.protocol, methods=methods, runs=[self.run], models=models)


def choose_defenses(inspection: Inspection) -> list[Choice]:
    for name in inspection.analysis:
        if check := getattr(registry.load("analyses", name), "check", None):
            check()
    labels = [registry.label(name_of("defenses", wanted)) for wanted in inspection.defense]
    pairs = zip(inspection.defense, labels, strict=True)
    return [choose("defenses", wanted, {}, inspection.parameters(label)) for wanted, label in pairs]


def check_names(inspection: Inspection, choices: Iterable[Choice], other_owners: Iterable[str] = ()) -> None:
    """Refuse two methods of one name, and a parameter for something that is not in the run."""
    owners = [*(choice.label.lower() for choice in choices), *other_owners]
    for owner in owners:
        if owners.count(owner) > 1 or owner in ("all", "clean"):
            raise InputError(f"The name {owner!r} is given twice or is reserved.")
    for name in inspection.set:
        owner = name.rpartition(".")[0]
        if owner.lower() not in owners:
            raise InputError(f"Cannot set {name}. {unknown_name('owner in this run:', owner, owners)}")


def check_defenses(defenses: Iterable[Choice], suspect: Suspect) -> None:
    for defense in defenses:
        try:
            with refusals_only():
                defense.method().check(suspect)
        except InputError as error:
            raise type(error)(f"{defense.label}: {error.args[0]}") from None


def describe_run(command: Any, inspection: Inspection, settings: dict[str, Any], choices: Iterable[Choice]) -> Run:
    """The settings from which `reproduce` writes a command line."""
    parameters = {name: value for choice in choices for name, value in choice.own_parameters.items()} | inspection.set
    shared = {
        "defense": [name_of("defenses", wanted) for wanted in inspection.defense],
        "analysis": inspection.analysis,
    }
    run = Run(command=command, settings=settings | shared | {"set": parameters}, versions=provenance.versions())
    return Run.model_validate_json(run.model_dump_json())
