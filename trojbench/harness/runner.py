"""From planned zoos to their report and files."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from trojbench import records
from trojbench.errors import InputError
from trojbench.harness.campaign import Finished, carry_out
from trojbench.harness.extras import gather_extras
from trojbench.harness.fitted import save_detector
from trojbench.harness.pools import make_pool
from trojbench.harness.scheduler import Scheduler, Watcher
from trojbench.harness.store import Store
from trojbench.harness.zoo import Zoo
from trojbench.report.publish import Report, check_no_foreign_tables, replace_manifest, write_files


@dataclass(frozen=True)
class Results:
    report: Report
    finished: list[Finished]
    failures: dict[str, str]


def check_writable(folder: Path) -> None:
    """So that a bad folder is refused before the work and not after it."""
    existing = next(place for place in (folder.resolve(), *folder.resolve().parents) if place.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {folder}: {existing} is {'read-only' if existing.is_dir() else 'a file'}.")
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
            self._write(results, out)
        return results

    def _write(self, results: Results, out: Path) -> None:
        report = results.report
        files = report.text_files() | {"records.jsonl": records.dump(report.zoos), "report.html": report.page()}
        write_files(out, files)
        written = list(files)
        for section, finished in zip(report.sections, results.finished, strict=True):
            folder = Path("detectors", section.slug if len(report.sections) > 1 else "")
            for validation in finished.validations:
                file = folder / f"{validation.defense.label}.safetensors"
                if save_detector(out / file, validation, finished.records, self.store, results.failures):
                    written.append(file.as_posix())
        replace_manifest(out / ".report-files.json", written)
