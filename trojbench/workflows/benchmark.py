"""`run`, `sweep` and `evaluate`: from settings to tables and files."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trojbench.api.errors import InputError, validated
from trojbench.config.experiment import Experiment, Inspection
from trojbench.config.suites import load_suite, merge
from trojbench.engine.executors import make_pool
from trojbench.engine.scheduler import ProgressListener, Scheduler
from trojbench.engine.store import Store
from trojbench.report.progress import ProgressDisplay
from trojbench.report.publish import Report, check_no_foreign_tables
from trojbench.results import records
from trojbench.runtime.writing import check_writable, whole_or_nothing, write_files
from trojbench.workflows.collect import Finished, complete
from trojbench.workflows.curves import check_logger, write_curves
from trojbench.workflows.export import check_export, export_zoo
from trojbench.workflows.extras import gather_extras
from trojbench.workflows.final_fit import save_detector
from trojbench.workflows.foreign import plan_foreign
from trojbench.workflows.plan import plan
from trojbench.workflows.zoo import Zoo
from trojbench.zoos import Defaults

Folder = str | Path | None


@dataclass(frozen=True)
class Results:
    report: Report
    finished: list[Finished]
    failures: dict[str, str]


class Benchmark:
    """Where and how the jobs run. The command line and the Python functions both work through it."""

    def __init__(
        self,
        store: Folder = None,
        out: Folder = None,
        executor: str = "local",
        workers: int | None = None,
        progress: bool = True,
        logger: str | None = None,
        dry_run: bool = False,
    ) -> None:
        self.store_root, self.out = store, Path(out) if out else None
        self.executor, self.workers, self.progress, self.dry_run = executor, workers, progress, dry_run
        self.logger = logger and check_logger(logger, self.out)

    @cached_property
    def store(self) -> Store:
        return Store.open(self.store_root)

    def run(self, settings: Mapping[str, Any], export: Folder = None, training_sets: bool = False) -> Results:
        settings = merge(settings)
        if settings.keys() <= Experiment.model_fields.keys() and not settings.get("attack"):
            raise InputError("Name an attack, as in --attack utt. `trojbench list` shows them all.")
        if training_sets and not export:
            raise InputError("The training sets are written with the models: give --export too.")
        zoo = plan(validated(Experiment, settings), self.store, self.dry_run, self.executor)
        if export:
            check_export(zoo, Path(export))
        results = self._execute(zoo.name, [zoo])
        if export:
            export_zoo(results.finished[0], self.store, Path(export), training_sets)
        return results

    def sweep(self, suite: str | Path, overrides: Mapping[str, Any]) -> Results:
        loaded = load_suite(str(suite), overrides)
        return self._execute(
            loaded.title, [plan(e, self.store, self.dry_run, self.executor) for e in loaded.experiments]
        )

    def evaluate(self, zoo: str | Path, defaults: Defaults, settings: Mapping[str, Any]) -> Results:
        planned = plan_foreign(Path(zoo), defaults, validated(Inspection, merge(settings)), self.store)
        return self._execute(planned.name, [planned])

    def on_plan(self, zoos: Sequence[Zoo], scheduler: Scheduler) -> None:
        """Called before the first job."""

    def on_results(self, results: Results) -> None:
        """Called once `out` is written."""

    def _execute(self, title: str, zoos: Sequence[Zoo]) -> Results:
        if self.out:
            check_writable(self.out)
            check_no_foreign_tables(self.out)
        listener = ProgressDisplay() if self.progress else ProgressListener()
        scheduler = Scheduler(self.store, make_pool(self.executor, self.workers), listener)
        with closing(scheduler.pool):
            self.on_plan(zoos, scheduler)
            finished = complete(zoos, scheduler)
        extras = [gather_extras(each, self.store, scheduler.failures) for each in finished]
        results = Results(Report(title, [each.records for each in finished], extras), finished, scheduler.failures)
        if self.out:
            with whole_or_nothing(self.out, manifest=".report-files.json") as draft:
                self._write(results, draft)
        self.on_results(results)
        return results

    def _write(self, results: Results, out: Path) -> None:
        report = results.report
        write_files(out, report.files() | {"records.jsonl": records.dump(report.zoos)})
        for section, finished in zip(report.sections, results.finished, strict=True):
            for validation in finished.validations:
                file = out / "detectors" / section.folder / f"{validation.defense.label}.safetensors"
                save_detector(file, validation, finished.records, self.store, results.failures)
            if self.logger:
                write_curves(self.logger, finished.zoo, self.store, out / "logs" / section.folder)
