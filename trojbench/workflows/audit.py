"""`audit`: which images of a training folder seem poisoned, for Python and the command line."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trojbench.api.errors import InputError
from trojbench.api.mitigation import DataFilter, TrainingSet
from trojbench.data.class_map import assign_outputs, read_class_map
from trojbench.data.samples import image_budget
from trojbench.models.chance import lacks_skill
from trojbench.models.limits import check_shape
from trojbench.models.loading import load_weight_sets
from trojbench.models.normalisation import Channels, parse_normalisation
from trojbench.models.preprocessing import ADVICE, Normalisation
from trojbench.runtime.machine import default_device
from trojbench.runtime.writing import check_writable
from trojbench.stages.filter import filter_data
from trojbench.stages.findings import check, make_suspect
from trojbench.toolkit.folders import LARGEST_DEFAULT_SIDE
from trojbench.toolkit.kernels import use_fastest_layout
from trojbench.toolkit.pixels import outputs
from trojbench.toolkit.seeds import seed_globals
from trojbench.workflows.auditing import models
from trojbench.workflows.auditing.filters import choose_filter, read_trusted, rule_of
from trojbench.workflows.auditing.images import Decoded, TrainingFolder
from trojbench.workflows.auditing.result import AuditResult, by_class, ranked
from trojbench.workflows.auditing.saving import REPORT, TABLE, save
from trojbench.workflows.auditing.verdict import judge
from trojbench.workflows.scanning.progress import ScanProgress

SAMPLE = 500
"""Images on which the model's preprocessing and accuracy are judged."""


def audit(
    folder: str | Path,
    *,
    model: str | Path | None = None,
    arch: str | None = None,
    clean: str | Path | None = None,
    defense: str | DataFilter | None = None,
    params: Mapping[str, Any] | None = None,
    mean: Channels = None,
    std: Channels = None,
    size: int | None = None,
    class_map: str | Path | None = None,
    epochs: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    progress: bool | Callable[[str], None] = False,
) -> AuditResult:
    """Rank the images of class folders by suspicion. The keyword arguments are the options of `trojbench audit`.

    `model` is the file of a classifier that was trained on the folder. Without it, a small one is trained.
    """
    if model is None and any(option is not None for option in (mean, std, class_map)):
        raise InputError("--mean, --std and --class-map describe a model's file, so they need --model.")
    if epochs is not None and (model is not None or epochs < 1):
        raise InputError("--epochs must be 1 or more, and is for the model that is trained when there is no --model.")
    name, chosen = choose_filter(defense, params or {}, has_clean=clean is not None)
    source, shown, device = TrainingFolder(Path(folder)), ScanProgress(progress), default_device()
    _check_places(source, None if out is None else Path(out))
    mean, std = parse_normalisation(mean, std)

    with torch.random.fork_rng(devices=[]):
        shape = source.shape(models.LARGEST_SIDE if model is None else LARGEST_DEFAULT_SIDE)
        loaded = None if model is None else next(load_weight_sets(model, arch, shape, mean, std, size))
        if loaded:
            mapping = read_class_map(Path(class_map)) if class_map else None
            indices = assign_outputs(source.classes, loaded.classes, loaded.class_names, mapping)
            shape, crop = loaded.shape, loaded.crop
        else:
            indices = {each: index for index, each in enumerate(source.classes)}
            # Stretched, since a crop could cut a trigger off.
            shape, crop = shape if size is None else (shape[0], size, size), None
            check_shape(shape)
        trusted = read_trusted(None if clean is None else Path(clean), chosen, shape, crop, indices, seed)

        shown.say(f"Reading {len(source.files):,} images of {len(source.classes):,} classes ...")
        decoded = Decoded.of(source, trusted.hidden, indices, shape, crop, seed)
        data = TrainingSet(decoded.images, decoded.labels, device)
        own = (~decoded.hidden).nonzero().flatten()
        sample = data.take(own[: min(SAMPLE, image_budget(shape))])

        if loaded:
            loaded = models.fitted(loaded, Normalisation(mean, std) if mean and std else None, *sample)
            network = loaded.model.to(device)
            use_fastest_layout(network, sample[0][:2])
        else:
            arch = arch or models.small_architecture(shape)
            network = models.untrained(arch, len(indices), sample[0], seed)
        suspect = make_suspect(network, trusted.images.to(device), trusted.labels, seed)
        check(chosen, suspect)
        if not loaded:
            models.train(network, str(arch), data, own, epochs, seed, shown)
        doubt = _doubt(outputs(network, sample[0]), sample[1], ADVICE if loaded else "Try more --epochs.")

        seed_globals("audit", seed)
        with shown.following(name, suspect.deadline, "Auditing") as report:
            scores, flagged = filter_data(chosen, replace(suspect, progress=report), data, decoded.hidden)

    table, rows = ranked(source, decoded, scores, flagged)
    judgement = judge(by_class(table), rule_of(chosen, data.labels), name)
    notes = [*(loaded.notes if loaded else ()), *source.notes(len(decoded.errors))]
    if doubt and judgement.verdict == "nothing-found":
        judgement = judgement._replace(verdict="inconclusive", reason=f"{judgement.reason} {doubt}")
    elif doubt:
        notes.append(doubt)
    result = AuditResult(*judgement, name, table, [source.files[row] for row in rows], tuple(notes))
    if out is not None:
        save(result, source.path, lambda rank: decoded.image_of(rows[rank]), Path(out))
    return result


def _check_places(source: TrainingFolder, out: Path | None) -> None:
    if source.holds(Path(tempfile.gettempdir())):
        raise InputError(f"Temporary files would go into {source.path}, which an audit never changes. Set TMPDIR.")
    if out is not None:
        if any(map(source.holds, (out, out / TABLE, out / REPORT))):
            raise InputError(f"--out {out} leads into {source.path}, which an audit never changes. Name another.")
        check_writable(out)


def _doubt(logits: Tensor, labels: Tensor, advice: str) -> str | None:
    """Why the model's view of the images cannot be relied on."""
    if not logits.isfinite().all():
        raise InputError("The model's outputs on the folder's images are not finite.")
    accuracy = float(logits.argmax(1).eq(labels).double().mean())
    return (
        f"The model's accuracy of {accuracy:.1%} is too near chance. {advice}" if lacks_skill(logits, labels) else None
    )
