"""Per-model records: the truth from which every table is built. A file is a header line, then a line per model."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trojbench.api.errors import InputError, validated

FORMAT = 1
CLEAN = "clean"
DESCRIPTIONS = ("changed", "kind", "stronger", "title")
"""What the records say of a method beyond its version and parameters."""


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class DefenseRecord(_Record):
    status: Literal["ok", "inconclusive", "failed", "skipped"] = "ok"
    reason: str | None = None
    seconds: float | None = None


class MitigationRecord(DefenseRecord):
    """Of the model that a defense made."""

    acc: float | None = None
    asr: float | None = None
    ra: float | None = None


class FilterRecord(DefenseRecord):
    auc: float | None = None
    tpr: float | None = None
    fpr: float | None = None


class ScanRecord(DefenseRecord):
    score: float | None = None
    target: int | None = None
    aiv: float | None = None
    """The anomaly index of the true target."""
    index: float | None = None
    """The anomaly index of the suspected target."""
    parts: dict[str, float | None] = Field(default_factory=dict)
    unseen: dict[str, float | None] = Field(default_factory=dict)
    """By attack, the score from a fit that saw no model of that attack."""
    fit: str | None = None
    """Identifies the cross-validation that gave a learnt score."""


DEFENSE_FIELDS: dict[str, type[DefenseRecord]] = {
    "scans": ScanRecord,
    "mitigations": MitigationRecord,
    "filters": FilterRecord,
}
"""Those of a `ModelRecord` that hold what defenses made of the model."""


class PruningPoint(_Record):
    method: str
    ratio: float
    acc: float
    asr: float | None


class ModelRecord(_Record):
    model: str
    attack: str
    poisoned: bool
    group: str
    """Models of one group share a fold."""
    seed: int | None = None
    source: int | None = None
    target: int | None = None
    tuned: bool = False
    """Fine-tuned models are compared with fine-tuned controls."""
    admitted: bool = True
    """Whether it counts in the detection tables."""
    failure: str | None = None
    hardware: str | None = None
    measures: dict[str, int | float | str | None] = Field(default_factory=dict)
    scans: dict[str, ScanRecord] = Field(default_factory=dict)
    mitigations: dict[str, MitigationRecord] = Field(default_factory=dict)
    filters: dict[str, FilterRecord] = Field(default_factory=dict)
    pruning: list[PruningPoint] = Field(default_factory=list)


class Protocol(_Record):
    """What must be equal before two zoos' models may share a table."""

    dataset: str
    data_digest: str
    arch: str
    arch_digest: str | None = None
    training: str | None = None
    goal: str | None = None
    recipe: dict[str, Any] = Field(default_factory=dict)
    rules: dict[str, Any] = Field(default_factory=dict)
    """Fixed classes and admission gates."""
    init: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda init: not init)
    """For fine-tuned models: their `parents`, and the `recipe` of any that trojbench trained."""


class Run(_Record):
    command: Literal["run", "evaluate"]
    settings: dict[str, Any]
    versions: dict[str, str]


class Records(_Record):
    """One zoo."""

    name: str
    protocol: Protocol
    methods: dict[str, dict[str, Any]]
    """Each attack's and defense's version and parameters, and each defense's kind."""
    runs: list[Run]
    models: list[ModelRecord] = Field(default_factory=list)

    @property
    def attacks(self) -> list[str]:
        return list(dict.fromkeys(model.attack for model in self.models if model.poisoned))

    @property
    def detectors(self) -> list[str]:
        return list(dict.fromkeys(name for model in self.models for name in model.scans))

    def identity(self, method: str) -> dict[str, Any]:
        """All that decides a method's results."""
        return {key: value for key, value in self.methods[method].items() if key not in DESCRIPTIONS}

    def is_learnt(self, defense: str) -> bool:
        return any(model.scans[defense].fit for model in self.models if defense in model.scans)


def dump(zoos: Iterable[Records]) -> str:
    lines = []
    for zoo in zoos:
        lines.append(json.dumps({"format": FORMAT, **zoo.model_dump(mode="json", exclude={"models"})}))
        lines += [model.model_dump_json(exclude_defaults=True) for model in zoo.models]
    return "".join(f"{line}\n" for line in lines)


def load(path: Path) -> list[Records]:
    zoos: list[Records] = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            values = json.loads(line)
            if not isinstance(values, dict) or not (zoos or "format" in values):
                raise InputError("it is not a trojbench record.")
            if "format" not in values:
                zoos[-1].models.append(validated(ModelRecord, values))
            elif (version := values.pop("format")) == FORMAT:
                zoos.append(validated(Records, values))
            else:
                raise InputError(f"it has format {version}, but this trojbench reads {FORMAT}.")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return zoos


def merge(zoos: Iterable[Records]) -> list[Records]:
    """Join the zoos that share a protocol. A model or scan that two of them hold counts once, as in the first."""
    merged: list[Records] = []
    for zoo in zoos:
        host = next((host for host in merged if _compatible(host, zoo)), None)
        if host is None:
            merged.append(zoo.model_copy(deep=True))
            continue
        host.methods |= zoo.methods
        host.runs += [run for run in zoo.runs if run not in host.runs]
        known = {model.model: model for model in host.models}
        for model in zoo.models:
            own = model.model_copy(deep=True)
            known[model.model] = _joined(known[model.model], own) if model.model in known else own
        host.models = list(known.values())
    return merged


def _joined(first: ModelRecord, second: ModelRecord) -> ModelRecord:
    """All that two records hold of one model. Where both have a result, the first one's stands."""
    if first.failure and not second.failure:
        first, second = second, first
    first.measures |= {name: value for name, value in second.measures.items() if name not in first.measures}
    for field in DEFENSE_FIELDS:
        held = getattr(first, field)
        for name, other in getattr(second, field).items():
            if name not in held or (_has_result(other) and not _has_result(held[name])):
                held[name] = other
    pruned = {(point.method, point.ratio) for point in first.pruning}
    first.pruning += [point for point in second.pruning if (point.method, point.ratio) not in pruned]
    return first


def _has_result(record: DefenseRecord) -> bool:
    return record.status in ("ok", "inconclusive")


def _compatible(first: Records, second: Records) -> bool:
    if first.protocol != second.protocol:
        return False
    if any(first.identity(name) != second.identity(name) for name in first.methods.keys() & second.methods.keys()):
        return False
    # A learnt detector could tell the models apart by it.
    if len({model.measures.get("precision") for model in (*first.models, *second.models)} - {None}) > 1:
        return False
    # The same files may be evaluated twice under different labels.
    truths = {model.model: (model.attack, model.poisoned) for model in first.models}
    if any(truths.get(model.model) not in (None, (model.attack, model.poisoned)) for model in second.models):
        return False
    # A control has one score for each detector, so two cross-validations over it cannot share a table.
    fits = {(model.model, name): scan.fit for model in first.models for name, scan in model.scans.items() if scan.fit}
    return all(
        fits.get((model.model, name), scan.fit) == scan.fit
        for model in second.models
        for name, scan in model.scans.items()
        if scan.fit
    )
