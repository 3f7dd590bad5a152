"""From planned zoos to their report and files."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from trojbench import records
from trojbench.harness.campaign import Finished, carry_out
from trojbench.harness.extras import gather_extras
from trojbench.harness.fitted import save_detector
from trojbench.harness.pools import make_pool
from trojbench.harness.scheduler import Scheduler, Watcher
from trojbench.harness.store import Store
from trojbench.harness.zoo import Zoo
from trojbench.report.publish import Report, check_no_foreign_tables
from trojbench.writing import check_writable, whole_or_nothing, write_files


@dataclass(frozen=True)
class Results:
    report: Report
    finished: list[Finished]
    failures: dict[str, str]


def check_out(folder: Path) -> None:
    check_writable(folder)
    check_no_foreign_tables(folder)


class Runner:
    def __init__(self, zoos: Sequence[Zoo], store: Store, executor: str, workers: int | None, watcher: Watcher) -> None:
        self.zoos, self.store = zoos, store
        self.scheduler = Scheduler(store, make_pool(executor, workers), watcher)

    def run(self, title: str, out: Path | None) -> Results:
        with closing(self.scheduler.pool):
            finished = carry_out(self.zoos, self.scheduler)
        failures = self.scheduler.failures
        extras = [gather_extras(each, self.store, failures) for each in finished]
        results = Results(Report(title, [each.records for each in finished], extras), finished, failures)
        if out:
            with whole_or_nothing(out, manifest=".report-files.json") as draft:
                self._write(results, draft)
        return results

    def _write(self, results: Results, out: Path) -> None:
        report = results.report
        files = report.text_files() | {"records.jsonl": records.dump(report.zoos), "report.html": report.page()}
        write_files(out, files)
        for section, finished in zip(report.sections, results.finished, strict=True):
            folder = out / "detectors" / (section.slug if len(report.sections) > 1 else "")
            for validation in finished.validations:
                file = folder / f"{validation.defense.label}.safetensors"
                save_detector(file, validation, finished.records, self.store, results.failures)
