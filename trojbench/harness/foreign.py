"""A zoo that was trained elsewhere."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trojbench import hardware, registry
from trojbench.errors import InputError
from trojbench.harness import metrics
from trojbench.harness.job import Context, ModelJob, Result
from trojbench.harness.store import Store
from trojbench.harness.zoo import Member, Zoo, check_defenses, check_names, choose_defenses, describe_run
from trojbench.models.normalisation import Channels
from trojbench.pixels import outputs
from trojbench.records import ModelRecord, Protocol
from trojbench.seeds import digest
from trojbench.spec import Inspection
from trojbench.zoos import Entry, read_zoo


@dataclass(frozen=True, eq=False)
class Admit(ModelJob):
    """Loads a model and measures its accuracy on the clean images."""

    stage = "admit"
    version = 2

    entry: Entry
    content: str
    is_small: bool
    readable: Entry
    """A model like it that is known to load."""

    def settings(self) -> dict[str, Any]:
        return {"content": self.content}

    @property
    def passes(self) -> int:
        return 500

    @property
    def family(self) -> Hashable:
        return self.entry.arch

    @property
    def small(self) -> bool:
        return self.is_small

    def load(self, context: Context) -> tuple[nn.Module, Tensor, Tensor]:
        stem = context.store.result(self.key).get("stem") if self.key in context.store else None
        return self.entry.open(context.device, stem)[:3]

    def specimen(self, context: Context) -> tuple[nn.Module, Sequence[int]]:
        model, images, *_ = self.readable.open(context.device)
        return model, images.shape[1:]

    def run(self, context: Context) -> Result:
        model, images, labels, choices = self.entry.open(context.device)
        logits = outputs(model, images, context.device)
        if not logits.isfinite().all():
            raise InputError("the model's outputs are not finite")
        return Result({"acc": metrics.accuracy(logits, labels), "classes": logits.shape[1], **choices})


def plan_foreign(
    path: Path,
    archs: Sequence[str],
    data: Path | None,
    mean: Channels,
    std: Channels,
    inspection: Inspection,
    store: Store,
) -> Zoo:
    defenses = choose_defenses(inspection)
    if not (defenses or inspection.analysis):
        raise InputError("Name at least one detector with --defense.")
    check_names(inspection, defenses)
    entries = read_zoo(path, [registry.portable(arch) for arch in archs], data, mean, std)
    context = Context(store, torch.device("cpu"))
    trials: dict[str | None, tuple[bool, Entry]] = {}
    problems = []
    for entry in entries:
        if entry.arch not in trials:
            try:
                suspect = Admit(entry, "", True, entry).suspect(context, inspection.seed)
            except (InputError, OSError) as error:  # A bad file is a failed row, unless every file is one.
                problems.append(error)
                continue
            check_defenses(defenses, suspect)
            trials[entry.arch] = hardware.is_small(suspect.model), entry
    if not trials:
        raise problems[0]

    any_trial = next(iter(trials.values()))
    jobs = [Admit(entry, entry.digest(), *trials.get(entry.arch, any_trial)) for entry in entries]
    members = [Member(_record(job), job, job) for job in jobs]
    arch = "+".join(sorted({registry.label(loadable or "own") for loadable in trials}))
    name = path.resolve().name if path.is_dir() else path.resolve().parent.name
    protocol = Protocol(dataset=name, data_digest=digest(sorted(job.content for job in jobs)), arch=arch)
    settings = {
        "zoo": str(path),
        "archs": archs,
        "data": data,
        "mean": mean,
        "std": std,
        "seed": inspection.seed or None,
    }
    run = describe_run("evaluate", inspection, settings, defenses)
    return Zoo(f"{name} {arch}", protocol, run, inspection, members, defenses)


def _record(job: Admit) -> ModelRecord:
    entry = job.entry
    return ModelRecord(
        model=entry.name,
        attack=entry.attack,
        poisoned=entry.poisoned,
        # By content, so that a model listed under two names cannot be on both sides of a fold.
        group=entry.group or job.content,
        source=entry.source,
        target=entry.target,
    )
