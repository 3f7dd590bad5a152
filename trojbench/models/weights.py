"""Reads the tensors in a checkpoint without running anything that it names, and matches them to a network."""

import pickle
import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.serialization import safe_globals

from trojbench.errors import InputError
from trojbench.models.architectures import brief
from trojbench.models.limits import check_file

DEEPEST_NESTING = 4
RESAVE = "Where you trust the file, load it and save `model.state_dict()`, or export it to ONNX."


class Skipped:
    """Stands in for a harmless value beside the weights, such as a NumPy score or the script's arguments."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


STAND_INS: list[Any] = [
    *((Skipped, f"numpy.{name}") for name in ("dtype", "ndarray")),
    *((Skipped, f"numpy.{mark}core.multiarray.{name}") for mark in ("", "_") for name in ("scalar", "_reconstruct")),
    *((Skipped, f"pathlib{part}.{system}Path") for part in ("", "._local") for system in ("Posix", "Windows")),
    *((Skipped, name) for name in ("argparse.Namespace", "types.SimpleNamespace", "datetime.timedelta")),
    (OrderedDict, "lightning.fabric.utilities.data.AttributeDict"),
    (OrderedDict, "lightning_fabric.utilities.data.AttributeDict"),
    (OrderedDict, "pytorch_lightning.utilities.parsing.AttributeDict"),
]


def read_tensors(file: Path) -> dict[str, Tensor]:
    """The tensors under dotted names, however they were nested."""
    if _is_safetensors(file):
        with _open_safetensors(file) as opened:
            return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 - not a dict
    tensors = dict(_flatten(_unpickle(file), "", DEEPEST_NESTING, set()))
    if not tensors:
        raise InputError(f"{file} holds no named tensors. {RESAVE}")
    return tensors


def read_metadata(file: Path) -> dict[str, str]:
    if not _is_safetensors(file):
        return {}
    with _open_safetensors(file) as opened:
        return opened.metadata() or {}


def _is_safetensors(file: Path) -> bool:
    check_file(file)
    with file.open("rb") as stream:
        start = stream.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
    return start[8:9] == b"{" and not start.startswith(b"PK\x03\x04")


def _open_safetensors(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise InputError(f"{file} is damaged: {brief(error)}") from None


def _unpickle(file: Path) -> object:
    try:
        with file.open("rb") as stream, safe_globals(STAND_INS), warnings.catch_warnings(action="ignore"):
            return torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:
        # torch's own message advises loading the file unsafely.
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if named:
            raise InputError(f"{file} names {named[1]}, and loading it would run that code. {RESAVE}") from None
        if "TorchScript" in str(error):
            raise InputError(f"{file} is a TorchScript archive, which holds code. {RESAVE}") from None
        raise InputError(f"{file} is damaged, or is not a safetensors, PyTorch or .onnx file.") from None


def _flatten(content: object, prefix: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if not prefix and isinstance(content, list | tuple):
        content = {str(index): part for index, part in enumerate(content)}
    if not isinstance(content, Mapping) or depth == 0 or id(content) in seen:
        return
    seen.add(id(content))
    for name, value in content.items():
        if isinstance(name, str) and isinstance(value, Tensor):
            yield prefix + name, value
        elif isinstance(name, str):
            yield from _flatten(value, f"{prefix}{name}.", depth - 1, seen)


@dataclass(frozen=True)
class Match:
    """A file's tensors beside those that a network expects."""

    expected: Mapping[str, Tensor]
    found: Mapping[str, Tensor]
    """Those under `prefix`, without it."""
    prefix: str

    @classmethod
    def of(cls, expected: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> "Match":
        """Under the prefix, such as `state_dict.module.`, that explains the most names."""
        prefixes = Counter(
            name[:start]
            for name in tensors
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
            if _uncompiled(name[start:]) in expected
        )
        prefix = max(prefixes, key=lambda prefix: (prefixes[prefix], -len(prefix)), default="")
        found = {_uncompiled(name[len(prefix) :]): tensors[name] for name in tensors if name.startswith(prefix)}
        return cls(expected, found, prefix)

    def misshapen(self) -> dict[str, tuple[torch.Size, torch.Size]]:
        """The expected and the found shape, where they differ."""
        shared = (name for name in self.expected if name in self.found and _matters(name))
        shapes = {name: (self.expected[name].shape, self.found[name].shape) for name in shared}
        return {name: pair for name, pair in shapes.items() if pair[0] != pair[1]}

    def problems(self) -> list[str]:
        missing = [name for name in self.expected if name not in self.found and _matters(name)]
        # Never ignored: the tensors that a network has no place for could be the backdoor.
        surplus = [name for name in self.found if name not in self.expected and _matters(name)]
        return [
            *(f"the tensor {name} is missing" for name in missing),
            *(f"{name} has the shape {tuple(b)}, not {tuple(a)}" for name, (a, b) in self.misshapen().items()),
            *(f"the network has no place for the tensor {name}" for name in surplus),
        ]

    def state(self) -> dict[str, Tensor]:
        return {name: self.found[name] if _matters(name) else value for name, value in self.expected.items()}


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _matters(name: str) -> bool:
    return not name.endswith("num_batches_tracked")
