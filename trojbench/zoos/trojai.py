"""Reads the layout of NIST's TrojAI image-classification rounds."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trojbench import registry
from trojbench.data.folders import class_order, picture_files, subfolders
from trojbench.data.samples import Sample
from trojbench.data.tables import read_text, whole_number
from trojbench.errors import InputError
from trojbench.models.architectures import is_builtin
from trojbench.models.limits import LARGEST_SIDE
from trojbench.models.loading import TORCHVISION
from trojbench.models.weights import read_tensors
from trojbench.zoos.entry import IMAGES_PER_CLASS, Defaults, Entry

WEIGHTS = ("model.safetensors", "model.onnx", "model-state-dict.pt", "model.pt")
EXAMPLES = ("clean-example-data", "clean_example_data", "example_data")
# Rounds that name their examples class_N_example_M feed the model the central 224 of 256 pixels.
EARLY_NAME = re.compile(r"class_(\d+)_example_\d+")
EARLY_CROP = 224 / 256
RENAMED = {"wideresnet50": "wideresnet502", "wideresnet101": "wideresnet1012"}


def model_folders(root: Path) -> list[Path]:
    models = root / "models" if (root / "models").is_dir() else root
    return [folder for folder in subfolders(models) if folder.name.startswith("id-")]


def read_trojai(folders: Sequence[Path], defaults: Defaults) -> list[Entry]:
    shared = Sample.of_folder(defaults.data.resolve(), IMAGES_PER_CLASS) if defaults.data else None
    entries = [_entry(folder.resolve(), defaults, shared) for folder in folders]
    # A round that is still pickled is refused once, not once for each model.
    if pickled := [entry.file for entry in entries if entry.file.name == "model.pt"]:
        read_tensors(pickled[0])
    return entries


def _entry(folder: Path, defaults: Defaults, shared: Sample | None) -> Entry:
    files = [folder / name for name in WEIGHTS if (folder / name).is_file()]
    if not files:
        raise InputError(f"{folder} holds none of {', '.join(WEIGHTS)}.")
    truth = whole_number(read_text(folder / "ground_truth.csv").strip())
    if truth not in (0, 1):
        raise InputError(f"{folder / 'ground_truth.csv'} must hold 0 or 1.")
    config = _config(folder / "config.json")
    attack, target, source = _trigger(config) if truth else ("clean", None, None)
    arch = None if files[0].suffix == ".onnx" else registry.portable(defaults.arch or _arch(folder, config))
    sample = shared or _examples(folder)
    return Entry(
        folder.name, bool(truth), attack, target, source, None, files[0], arch, sample, defaults.mean, defaults.std
    )


def _config(file: Path) -> dict[str, Any]:
    try:
        return _fields(json.loads(read_text(file))) if file.exists() else {}
    except json.JSONDecodeError as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None


def _fields(content: Any) -> dict[str, Any]:
    """Plain JSON: the classes that jsonpickle names in it are never looked up."""
    state = content.get("py/state", content) if isinstance(content, dict) else None
    return {name.lower(): value for name, value in state.items()} if isinstance(state, dict) else {}


def _trigger(config: dict[str, Any]) -> tuple[str, int | None, int | None]:
    """The trigger's kind, and its target and source where the model has just one of each."""
    listed = config.get("triggers")
    triggers = [_fields(trigger) for trigger in listed] if isinstance(listed, list) else []

    def only(*names: str) -> str:
        values = {str(fields[name]) for fields in (config, *triggers) for name in names if fields.get(name) is not None}
        return values.pop() if len(values) == 1 else ""

    return (
        only("trigger_type", "type") or "poisoned",
        whole_number(only("trigger_target_class", "target_class")),
        whole_number(only("triggered_classes", "source_class").strip("[]")),
    )


def _arch(folder: Path, config: dict[str, Any]) -> str:
    from torchvision import models

    name = str(config.get("model_architecture")).removeprefix("classification:")
    plain = name.replace("_", "").replace("squeezenetv", "squeezenet")
    plain = re.sub(r"shufflenet(\d\d)", r"shufflenetv2x\1", RENAMED.get(plain, plain))
    for candidate in models.list_models(models):
        if candidate.replace("_", "") == plain:
            return TORCHVISION + candidate
    if is_builtin(name):
        return name
    raise InputError(f"{folder / 'config.json'} names no architecture of torchvision or timm ({name}). Give --arch.")


def _examples(folder: Path) -> Sample:
    files = next(filter(None, (picture_files(folder / name) for name in EXAMPLES)), None)
    if files is None:
        raise InputError(f"{folder} has no images in {' or '.join(EXAMPLES)}. Give --data.")
    by_class = defaultdict(list)
    for file in files:
        early = EARLY_NAME.fullmatch(file.stem)
        label = whole_number(early[1] if early else read_text(file.with_suffix(".json")).strip())
        if label is None:
            raise InputError(f"{file.with_suffix('.json')} must hold a class index.")
        by_class[str(label)].append(file)
    sample = Sample.of_files({name: by_class[name] for name in class_order(by_class)}, IMAGES_PER_CLASS)
    return (
        replace(sample, crop=EARLY_CROP)
        if EARLY_NAME.fullmatch(files[0].stem)
        else replace(sample, largest_side=LARGEST_SIDE)
    )
