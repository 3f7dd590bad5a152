"""Handing the stored training curves to Lightning's loggers."""

from importlib.util import find_spec
from pathlib import Path

from trojbench.api.errors import InputError, unknown_name
from trojbench.engine.store import Store
from trojbench.training.learner import CURVES
from trojbench.workflows.zoo import Zoo

LOGGERS = {"csv": "CSVLogger", "tensorboard": "TensorBoardLogger"}


def check_logger(name: str, out: Path | None) -> str:
    if name.lower() not in LOGGERS:
        raise unknown_name("logger", name, LOGGERS)
    if name.lower() == "tensorboard" and not find_spec("tensorboard"):
        raise InputError("--logger tensorboard needs TensorBoard: pip install 'trojbench[tensorboard]'")
    if not out:
        raise InputError("The logs are written under `out`, so give that too.")
    return name.lower()


def write_curves(name: str, zoo: Zoo, store: Store, folder: Path) -> None:
    """A log for each model that has curves, with a step for each epoch."""
    from lightning.pytorch import loggers

    for member in zoo.members:
        if member.model.key in store and (curves := store.tensors(member.model.key).get("curves")) is not None:
            logger = getattr(loggers, LOGGERS[name])(folder, name="", version=member.record.model)
            for epoch, values in enumerate(curves.tolist(), 1):
                logger.log_metrics(dict(zip(CURVES, values, strict=True)), epoch)
            logger.finalize("finished")
