"""Every command, as a user calls it."""

import os
import shlex
import subprocess
import sys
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
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.call(sys.argv[1:])
print(code, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""Run in a small process of its own, since a child's peak memory starts at its parent's."""


def every_command(folder: Path) -> Iterator[Timing]:
    """The peak is that of the largest process."""
    environment = os.environ | {"TROJBENCH_STORE": str(folder / "commands")}
    for work, line in COMMANDS:
        command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "trojbench", *shlex.split(line)]
        done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
        code, seconds, kilobytes = map(float, done.stdout.split()[-3:])
        if code not in (VERDICTS if work == "scan" else (0,)):
            raise subprocess.CalledProcessError(int(code), line)
        yield Timing(work, seconds, kilobytes / 1024)
