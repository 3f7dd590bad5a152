"""Writing a trained zoo in the form that `evaluate` reads."""

from pathlib import Path

import pandas as pd
import torch

from trojbench.data.cache import Data
from trojbench.errors import InputError
from trojbench.harness.campaign import Finished
from trojbench.harness.job import Context
from trojbench.harness.store import Store, serialise
from trojbench.harness.train import Train
from trojbench.models.architectures import Classifier
from trojbench.models.loading import Export
from trojbench.models.wrapping import Wrapping
from trojbench.report.formats import to_csv
from trojbench.report.page import png
from trojbench.writing import check_writable, whole_or_nothing


def check_export(folder: Path) -> None:
    check_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"The export folder {folder} is not empty.")


def export_zoo(finished: Finished, store: Store, folder: Path) -> None:
    """The admitted models, the detectors' clean images and `zoo.csv`."""
    with whole_or_nothing(folder) as draft:
        _write_zoo(finished, store, draft)


def _write_zoo(finished: Finished, store: Store, folder: Path) -> None:
    (folder / "models").mkdir()
    rows = []
    for member, record in zip(finished.zoo.members, finished.records.models, strict=True):
        job = member.model
        assert isinstance(job, Train)
        if record.admitted:
            file = f"models/{record.model}.safetensors"
            (folder / file).write_bytes(_checkpoint(job, Context(store, torch.device("cpu"))))
            row = record.model_dump(include={"attack", "source", "target", "group"})
            measures = {name: record.measures.get(name) for name in ("acc", "asr")}
            rows.append({"file": file, "poisoned": int(record.poisoned), **row, "data": "images", **measures})
    first = finished.zoo.members[0].model
    assert isinstance(first, Train)
    _write_images(first.blueprint.data, folder / "images")
    (folder / "zoo.csv").write_text(to_csv(pd.DataFrame(rows, dtype=object)), encoding="utf-8")


def _checkpoint(job: Train, context: Context) -> bytes:
    data, backdoor, (model, _) = job.blueprint.data, job.backdoor, job.open(context)
    # The image folders are named by index, which numbers as class names would contradict.
    names = () if any(name.isdecimal() for name in data.class_names) else data.class_names
    export = Export(arch=job.blueprint.arch, shape=data.shape, classes=data.classes, class_names=names)
    if backdoor and not isinstance(model, Classifier):
        export.wrapping = Wrapping(
            attack=backdoor.attack.label,
            parameters=backdoor.attack.given,
            task=backdoor.task(),
            seed=backdoor.trigger_rng().initial_seed(),
        )
    return serialise(model.state_dict(), {"trojbench": export.model_dump_json()})


def _write_images(data: Data, folder: Path) -> None:
    for number, (image, label) in enumerate(zip(*data.split("probe"), strict=True)):
        (folder / str(int(label))).mkdir(parents=True, exist_ok=True)
        (folder / str(int(label)) / f"{number:06d}.png").write_bytes(png(image))
