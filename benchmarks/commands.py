"""Every command, as a user calls it."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.workbench import Timing

RUN = "run --attack utt --defense topo"
COMMANDS = (
    ("--help", "--help"),
    ("list", "list"),
    ("run, empty store", RUN),
    ("run, again", RUN),
    ("run, adding badnet and nc", "run --attack badnet,utt --defense topo,nc"),
    ("run, exporting", f"{RUN} --export zoo"),
    ("evaluate, 40 models", "evaluate zoo/zoo.csv --defense topo --out evaluated"),
    ("scan", "scan zoo/models/utt-000.safetensors --data zoo/images"),
    ("sweep --dry-run", "sweep twin-pgd --dry-run"),
    ("leaderboard", "leaderboard results"),
    ("check", "check badnet"),
    ("store", "store --prune"),
    ("run, 40 one-epoch models", "run --attack badnet --defense weights --epochs 1 --models 20 --seed 1"),
    ("run, 400 one-epoch models", "run --attack badnet --defense weights --epochs 1 --models 200 --seed 2"),
)
VERDICTS = (0, 3, 4)


def every_command(folder: Path) -> Iterator[Timing]:
    """The peak is that of the largest process."""
    environment = os.environ | {"TROJBENCH_STORE": str(folder / "commands")}
    for work, line in COMMANDS:
        started = time.perf_counter()
        command = [sys.executable, "-m", "trojbench", *shlex.split(line)]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (VERDICTS if work == "scan" else (0,)):
            raise subprocess.CalledProcessError(process.returncode, command)
        yield Timing(work, time.perf_counter() - started, usage.ru_maxrss / 1024)
