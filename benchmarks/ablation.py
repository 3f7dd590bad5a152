"""What the hand-written fast path gains on a command that it suits. One that gains under 1.25x is to be deleted."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.workbench import Timing

COMMAND = "run --attack badnet --training pgd --models 2 --epochs 20 --workers 1"
SWITCH_OFF = "import trojbench.training.learner as it; it.with_images_abreast = lambda model: model"


def fast_path(folder: Path) -> Iterator[Timing]:
    seconds = []
    for store, change in (("with", ""), ("without", SWITCH_OFF)):
        program, started = f"from trojbench import cli\n{change}\ncli.main()", time.perf_counter()
        arguments = [sys.executable, "-c", program, *COMMAND.split(), "--store", store]
        subprocess.run(arguments, cwd=folder, capture_output=True, check=True)
        seconds.append(time.perf_counter() - started)
    yield Timing("images abreast", seconds[0], peer_seconds=seconds[1], note="the peer is the same command without it")
