"""Running each missing job once its parents are done."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from trojbench.api.errors import InputError
from trojbench.engine.executors import Pool
from trojbench.engine.job import Job, with_ancestors
from trojbench.engine.store import Store
from trojbench.engine.worker import Outcome
from trojbench.runtime.writing import check_writable


class ProgressListener:
    """Hears how a run goes. This base says nothing."""

    def begin(self, jobs: Sequence[Job], concurrency: int) -> None: ...

    def finish(self, job: Job, seconds: float, failure: str | None) -> None: ...

    def end(self) -> None: ...


class Scheduler:
    def __init__(self, store: Store, pool: Pool, progress: ProgressListener) -> None:
        self.store, self.pool, self.progress = store, pool, progress
        self.failures: dict[str, str] = {}
        """The reason, by key. Failures are not stored, so the next run tries them again."""
        self._children: dict[str, list[Job]] = defaultdict(list)
        self._awaited: dict[str, int] = {}
        self._ready: dict[Hashable, deque[Job]] = defaultdict(deque)
        self._retries: deque[tuple[Job, bool]] = deque()
        self._running: dict[Future[Outcome], list[Job]] = {}
        self._alone: Future[Outcome] | None = None
        self._verified: set[str] = set()

    def missing(self, jobs: Iterable[Job]) -> list[Job]:
        """The jobs, and their ancestors, that the store lacks. Those that it has are checked."""
        wanted = with_ancestors(jobs, self.store)
        stored = {key for key in wanted if key in self.store}
        self.store.reuse(sorted(stored - self._verified))
        self._verified |= stored
        return [job for key, job in wanted.items() if key not in stored]

    def run(self, jobs: Iterable[Job]) -> None:
        todo = self.missing(jobs)
        if not todo:
            return
        check_writable(self.store.unfinished)
        keys = {job.key for job in todo}
        for job in todo:
            awaited = {parent.key for parent in (*job.parents, *job.inputs)} & keys
            self._awaited[job.key] = len(awaited)
            for key in awaited:
                self._children[key].append(job)
            if not awaited:
                self._ready[job.kind].append(job)
        self.progress.begin(todo, self.pool.concurrency(todo[0]))
        try:
            while self._ready or self._retries or self._running:
                while self._submit_next():
                    pass
                for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                    self._collect(future)
        finally:
            self.progress.end()

    def _has_room(self, job: Job) -> bool:
        busy = sum(self.pool.threads(jobs[0]) for jobs in self._running.values())
        fits = len(self._running) < self.pool.workers and busy + self.pool.threads(job) <= self.pool.cores
        return not self._running or (fits and self._alone not in self._running)

    def _submit_next(self) -> bool:
        alone = False
        if self._retries:
            job, alone = self._retries[0]
            if not self._has_room(job) or (alone and self._running):
                return False
            jobs = [self._retries.popleft()[0]]
        elif self._ready:
            # Long jobs that others wait for go first, so that no worker idles at the end.
            queue = max(self._ready.values(), key=lambda queue: (len(self._children[queue[0].key]), queue[0].passes))
            if not self._has_room(queue[0]):
                return False
            jobs = [queue.popleft() for _ in range(min(len(queue), queue[0].group_size if self.pool.gpus else 1))]
            if not queue:
                del self._ready[jobs[0].kind]
        else:
            return False
        future = self.pool.submit(jobs, self.store)
        self._running[future] = jobs
        self._alone = future if alone else None
        return True

    def _collect(self, future: Future[Outcome]) -> None:
        jobs = self._running.pop(future)
        if error := future.exception():
            reason = f"its worker died ({type(error).__name__}), most likely out of memory: try fewer --workers"
            outcome = Outcome(failure=reason, crowded=True)
        else:
            outcome = future.result()
        if outcome.disk_full:
            raise InputError(
                f"The disk of the store {self.store.root} is full ({outcome.failure}). Finished jobs are safe. "
                "Free some space, perhaps with `trojbench store --prune --unused-days 30`, and run again."
            )
        if outcome.failure and (len(jobs) > 1 or (outcome.crowded and future is not self._alone)):
            self._retries.extend((job, len(jobs) == 1) for job in jobs)
            return
        for job in jobs:
            self._finish(job, outcome.seconds / len(jobs), outcome.failure)

    def _finish(self, job: Job, seconds: float, failure: str | None) -> None:
        self.progress.finish(job, seconds, failure)
        if failure:
            self.failures[job.key] = failure
        for child in self._children.pop(job.key, []):
            self._awaited[child.key] -= 1
            if child.key in self.failures:
                continue
            if failure:
                self._finish(child, 0, failure)
            elif not self._awaited[child.key]:
                self._ready[child.kind].append(child)
