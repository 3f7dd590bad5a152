"""A planned zoo: its models with their ground truth, and what is to be done with them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

from trojbench.api.defense import Defense, Suspect, ZooDefense
from trojbench.api.errors import InputError, unknown_name
from trojbench.config import registry
from trojbench.config.experiment import Inspection
from trojbench.config.methods import MethodSpec, choose, name_of
from trojbench.engine.job import Job
from trojbench.results.records import DEFENSE_FIELDS, ModelRecord, Protocol, Records, Run
from trojbench.runtime import machine
from trojbench.runtime.failures import refusals_only
from trojbench.stages.analyse import AnalysedModel, Analysis
from trojbench.stages.jobs import ModelJob, Stage
from trojbench.workflows.kinds import kind_of


@dataclass(frozen=True)
class Member:
    record: ModelRecord
    """What is known before any job runs."""
    model: ModelJob
    measure: Job
    curves: Mapping[str, Job] = field(default_factory=dict)
    """By the kind of pruning."""
    parent_measure: Job | None = None
    trigger_from: ModelJob | None = None
    """The model whose true trigger an analysis shows to this one."""

    @property
    def measures(self) -> list[Job]:
        return [self.measure, *([self.parent_measure] if self.parent_measure else [])]


@dataclass(frozen=True)
class Zoo:
    name: str
    protocol: Protocol
    run: Run
    inspection: Inspection
    members: list[Member]
    defenses: list[MethodSpec]
    attacks: list[MethodSpec] = field(default_factory=list)
    stronger: Mapping[str, list[str]] = field(default_factory=dict)
    """By attack, how it exceeds its paper's settings."""

    @cached_property
    def detectors(self) -> list[MethodSpec]:
        return [defense for defense in self.defenses if isinstance(defense.method(), Defense)]

    @cached_property
    def defense_jobs(self) -> list[dict[str, dict[str, Stage]]]:
        """For each member, by the field of its record and by defense. A `ZooDefense` reads the model itself."""
        jobs: list[dict[str, dict[str, Stage]]] = [{name: {} for name in DEFENSE_FIELDS} for _ in self.members]
        for defense in self.defenses:
            cls = type(defense.method())
            for (name, job), (member, own) in product(kind_of(cls).jobs.items(), zip(self.members, jobs, strict=True)):
                if issubclass(cls, ZooDefense):
                    own[name][defense.label] = member.model
                elif member.record.poisoned or name != "filters":
                    own[name][defense.label] = job(member.model, defense, self.inspection.seed)
        return jobs

    def scans(self, detector: str) -> list[Stage]:
        return [own["scans"][detector] for own in self.defense_jobs]

    def jobs(self) -> list[Job]:
        """All but those that depend on which models are admitted."""
        own = [job for member in self.members for job in (*member.measures, *member.curves.values())]
        defenses = [job for fields in self.defense_jobs for jobs in fields.values() for job in jobs.values()]
        return own + [job for job in defenses if not job.obstacle]

    def analyses(self, records: Records) -> list[Analysis]:
        pairs = zip(self.members, records.models, strict=True)
        models = tuple(AnalysedModel(r.model, r.poisoned, m.model, m.trigger_from) for m, r in pairs if r.admitted)
        return [Analysis(name, models, self.inspection.seed) for name in self.inspection.analysis if models]

    def blank_records(self) -> Records:
        methods = {
            choice.label: choice.identity
            | {"changed": choice.changed, "title": vars(type(choice.method())).get("title", "")}
            for choice in (*self.attacks, *self.defenses)
        }
        for defense in self.defenses:
            methods[defense.label]["kind"] = kind_of(type(defense.method())).name
        for label, settings in self.stronger.items():
            methods[label]["stronger"] = settings
        models = [member.record.model_copy(deep=True) for member in self.members]
        return Records(name=self.name, protocol=self.protocol, methods=methods, runs=[self.run], models=models)


def choose_defenses(inspection: Inspection) -> list[MethodSpec]:
    for name in inspection.analysis:
        if check := getattr(registry.load("analyses", name), "check", None):
            check()
    labels = [registry.label(name_of("defenses", wanted)) for wanted in inspection.defense]
    pairs = zip(inspection.defense, labels, strict=True)
    return [choose("defenses", wanted, {}, inspection.parameters(label)) for wanted, label in pairs]


def check_names(inspection: Inspection, choices: Iterable[MethodSpec], other_owners: Iterable[str] = ()) -> None:
    """Refuse two methods of one name, and a parameter for something that is not in the run."""
    owners = [*(choice.label.lower() for choice in choices), *other_owners]
    for owner in owners:
        if owners.count(owner) > 1 or owner in ("all", "clean"):
            raise InputError(f"The name {owner!r} is given twice or is reserved.")
    for name in inspection.set:
        owner = name.rpartition(".")[0]
        if owner.lower() not in owners:
            raise InputError(f"Cannot set {name}. {unknown_name('owner in this run:', owner, owners)}")


def check_defenses(defenses: Iterable[MethodSpec], suspect: Suspect) -> None:
    for defense in defenses:
        try:
            with refusals_only():
                defense.method().check(suspect)
        except InputError as error:
            raise type(error)(f"{defense.label}: {error.args[0]}") from None


def describe_run(command: Any, inspection: Inspection, settings: dict[str, Any], choices: Iterable[MethodSpec]) -> Run:
    """The settings from which `reproduce` writes a command line."""
    parameters = {name: value for choice in choices for name, value in choice.own_parameters.items()} | inspection.set
    shared = {
        "defense": [name_of("defenses", wanted) for wanted in inspection.defense],
        "analysis": inspection.analysis,
    }
    run = Run(command=command, settings=settings | shared | {"set": parameters}, versions=machine.versions())
    return Run.model_validate_json(run.model_dump_json())
