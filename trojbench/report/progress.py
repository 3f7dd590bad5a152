"""Progress with the time left, on stderr."""

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from trojbench.engine.job import Job
from trojbench.engine.scheduler import ProgressListener
from trojbench.toolkit.digits import duration

LOG_SECONDS = 15


class ProgressDisplay(ProgressListener):
    """A bar on a terminal; elsewhere a line now and then."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

    def begin(self, jobs: Sequence[Job], concurrency: int) -> None:
        self.concurrency, self.total = concurrency, len(jobs)
        self.left = Counter(job.kind for job in jobs)
        self.passes = {job.kind: job.passes for job in jobs}
        self.timings: dict[Hashable, list[float]] = defaultdict(list)
        self.reasons: set[str] = set()
        self.logged = time.monotonic()
        self.live = self.console.is_terminal or self.console.is_jupyter
        columns = BarColumn(), MofNCompleteColumn(), "jobs", TimeElapsedColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, console=self.console, transient=True, disable=not self.live)
        self.task = self.bar.add_task("starting", total=self.total)
        self.bar.start()

    def finish(self, job: Job, seconds: float, failure: str | None) -> None:
        self.left[job.kind] -= 1
        if failure is None:
            self.timings[job.kind].append(seconds)
        elif failure not in self.reasons:
            self.reasons.add(failure)
            self.console.print(f"A {job.stage} job failed: {failure}")
        remaining = f"about {duration(self._seconds_left())} left" if self.timings else ""
        self.bar.update(self.task, advance=1, description=remaining)
        if not self.live and time.monotonic() - self.logged > LOG_SECONDS:
            self.logged = time.monotonic()
            self.console.print(f"{self.total - self.left.total()}/{self.total} jobs done, {remaining}")

    def _seconds_left(self) -> float:
        """A kind of job that has not run yet is priced by its passes, at the rate so far."""
        # The latest few, since a worker's first job also pays for its imports.
        typical = {kind: sum(times[-4:]) / len(times[-4:]) for kind, times in self.timings.items()}
        rate = sum(typical.values()) / sum(self.passes[kind] for kind in typical)
        return sum(n * typical.get(kind, rate * self.passes[kind]) for kind, n in self.left.items()) / self.concurrency

    def end(self) -> None:
        if self.live:
            self.bar.stop()
