"""Labelled collections of models that were trained elsewhere."""

from collections.abc import Sequence
from pathlib import Path

from trojbench.api.errors import InputError
from trojbench.models.architectures import check_name
from trojbench.models.normalisation import Channels, parse_normalisation
from trojbench.zoos.entry import Defaults, Entry
from trojbench.zoos.table import read_zoo_table
from trojbench.zoos.trojai import model_folders, read_trojai

__all__ = ["Entry", "read_zoo"]


def read_zoo(
    path: Path, archs: Sequence[str] = (), data: Path | None = None, mean: Channels = None, std: Channels = None
) -> list[Entry]:
    """The models of a zoo.csv, of a folder that holds one, or of a NIST TrojAI round.

    The other arguments serve models that state none of their own. `archs` is also all the code that may run.
    """
    for arch in archs:
        check_name(arch)
    defaults = Defaults(tuple(archs), data, *parse_normalisation(mean, std))
    if not path.is_dir():
        return read_zoo_table(path, defaults)
    if (path / "zoo.csv").is_file():
        return read_zoo_table(path / "zoo.csv", defaults)
    if folders := model_folders(path):
        return read_trojai(folders, defaults)
    raise InputError(f"{path} holds neither a zoo.csv nor TrojAI's models/id-*/ folders.")
