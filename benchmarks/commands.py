"""Every command, as a user calls it."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from benchmarks import synthetic
from benchmarks.methods import SIZES
from benchmarks.workbench import Timing

PARTS = ("commands", "commands-zoos", "commands-data", "commands-defenses")
RUN = "run --attack utt --defense topo"
USUAL = (
    ("--help", "--help"),
    ("list", "list"),
    ("run, empty store", RUN),
    ("run, again", RUN),
    ("run, adding badnet and nc", "run --attack badnet,utt --defense topo,nc"),
    ("run, exporting", f"{RUN} --export zoo"),
    ("evaluate, 40 models", "evaluate zoo/zoo.csv --defense topo --out evaluated"),
    ("scan", "scan zoo/models/utt-000.safetensors --data zoo/images"),
    ("sweep", "sweep topo-small --out swept"),
    ("sweep --dry-run", "sweep twin-pgd --dry-run"),
    ("leaderboard", "leaderboard results"),
    ("check", "check badnet"),
    ("store", "store --prune"),
)
BRIEF = "run --attack badnet --goal all-to-one --set admit_asr=0 --epochs 1"


def _on_a_zoo_of(models: int) -> Iterator[tuple[str, str]]:
    run, zoo = f"{BRIEF} --defense weights,ni --models {models // 2} --seed {models} --out run{models}", f"zoo{models}"
    for work, line in (
        ("run", run),
        ("run again, exporting", f"{run} --export {zoo}"),
        ("evaluate", f"evaluate {zoo}/zoo.csv --defense weights,ni --out evaluated{models}"),
        ("calibrate", f"calibrate run{models}/scores.csv --held-out evaluated{models}/scores.csv --out cuts.json"),
        ("leaderboard", f"leaderboard run{models}"),
        ("store", "store --prune"),
    ):
        yield f"{models} one-epoch models: {work}", line


def _exporting_run(size: str) -> str:
    arch, epochs, data = SIZES[size]
    settings = " ".join(f"--set dataset.{name}={value}" for name, value in data.items())
    dataset = f"--dataset {shlex.quote(synthetic.NAME)} {settings}"
    return f"{BRIEF} --epochs {epochs} --models 1 --arch {arch} {dataset} --export {size}"


def _defenses_on(size: str) -> Iterator[tuple[str, str]]:
    model, images = f"{size}/models/badnet-000.safetensors", f"{size}/training-sets/badnet-000"
    for work, line in (
        ("run, exporting the training set", f"{_exporting_run(size)} --export-training-sets"),
        ("scan of two models", f"scan {size}/models --data {size}/images --out scanned"),
        ("repair", f"repair {model} --data {size}/images --out repaired.safetensors"),
        ("audit", f"audit {images} --out audited"),
        ("audit --model", f"audit {images} --model {model} --out audited"),
    ):
        yield f"{size}: {work}", line


def _on_data_of(size: str, scan_budget: float) -> Iterator[tuple[str, str]]:
    for work, line in (
        ("run", _exporting_run(size)),
        ("evaluate", f"evaluate {size}/zoo.csv --defense weights --out evaluated"),
        ("scan", f"scan {size}/models/badnet-000.safetensors --data {size}/images --time-budget {scan_budget}"),
    ):
        yield f"{size}: {work}", line


VERDICTS = (0, 3, 4)
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.call(sys.argv[1:])
print(code, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""Run in a small process of its own, since a child's peak memory starts at its parent's."""


def _lines(part: str, scan_budget: float) -> Iterable[tuple[str, str]]:
    if part == "commands-zoos":
        return chain(_on_a_zoo_of(80), _on_a_zoo_of(800))
    if part == "commands-data":
        return chain(_on_data_of("medium", scan_budget), _on_data_of("large", scan_budget))
    if part == "commands-defenses":
        return chain(_defenses_on("small"), _defenses_on("tenfold"))
    return USUAL


def every_command(folder: Path, part: str, scan_budget: float) -> Iterator[Timing]:
    """The peak is that of the largest process."""
    environment = os.environ | {"TROJBENCH_STORE": str(folder / "commands")}
    for work, line in _lines(part, scan_budget):
        command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "trojbench", *shlex.split(line)]
        done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True)
        code, seconds, kilobytes = map(float, done.stdout.split()[-3:])
        if code not in (VERDICTS if line.startswith(("scan", "repair", "audit")) else (0,)):
            raise subprocess.CalledProcessError(int(code), line)
        yield Timing(work, seconds, kilobytes / 1024)
