"""Fitting several models at once, each on a CUDA stream of its own."""

import logging
import os
import signal
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from trojbench import hardware
from trojbench.denormals import denormals_flushed
from trojbench.failures import Terminated
from trojbench.seeds import OwnGlobals
from trojbench.training.modules import StandardTraining

SMALL_MODEL_STRETCH = 32
"""Steps for each turn of Lightning's loop, which would otherwise take a tenth of a small model's time."""

# Lightning's import sets this. Without a GPU, it makes each optimiser step search the disk for NVIDIA's library.
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


class Cohort(LightningModule):
    """Steps its members in turn. They share a recipe, but may resume from different epochs."""

    def __init__(self, members: Sequence[StandardTraining], after_epoch: Callable[[], None]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.members = members
        self.registered = nn.ModuleList(members)
        self.after_epoch = after_epoch
        self.own_globals = {member: OwnGlobals(member.lr.device) for member in members}
        self.active: list[StandardTraining] = []

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [member.optimiser for member in self.members]

    def _globals_of(self, member: StandardTraining) -> AbstractContextManager[None]:
        """Dropout draws from the global generators, which members must not share."""
        return self.own_globals[member].in_use() if len(self.members) > 1 else nullcontext()

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def on_train_epoch_start(self) -> None:
        epoch = min(member.epochs_done for member in self.members)
        self.active = [member for member in self.members if member.epochs_done == epoch]
        self._wait()
        for member in self.active:
            with _stream_of(member), self._globals_of(member):
                member.on_train_epoch_start()

    def training_step(self, steps: int) -> None:
        for _ in range(steps):
            for member in self.active:
                with _stream_of(member), self._globals_of(member) if member.replay.graph is None else nullcontext():
                    member.training_step()

    def on_train_epoch_end(self) -> None:
        self._wait()
        for member in self.active:
            member.on_train_epoch_end()
        self.after_epoch()


def _stream_of(member: StandardTraining) -> AbstractContextManager[object]:
    return torch.cuda.stream(member.replay.stream) if member.replay.stream else nullcontext()


class _StayOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning would copy every model and optimiser to the CPU."""


def fit(members: Sequence[StandardTraining], after_epoch: Callable[[], None] = lambda: None) -> None:
    first = members[0]
    device = first.feed.device
    stretch = SMALL_MODEL_STRETCH if hardware.is_small(first.model) else 1
    stretches = [min(stretch, first.steps - done) for done in range(0, first.steps, stretch)]
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            strategy=_StayOnDevice(device),
            max_epochs=first.recipe.epochs - min(member.epochs_done for member in members),
            benchmark=device.type == "cuda",
            barebones=True,
            # A job is never one rank of a distributed run, whatever SLURM or MPI variables it inherits.
            plugins=[LightningEnvironment()],
        )
        try:
            with denormals_flushed():
                trainer.fit(Cohort(members, after_epoch), stretches)
        except SystemExit as stop:
            # Lightning turns SIGTERM into a clean exit, and Ctrl-C into an exit that a notebook cannot tell apart.
            if trainer.received_sigterm:
                raise Terminated(128 + signal.SIGTERM) from None
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
