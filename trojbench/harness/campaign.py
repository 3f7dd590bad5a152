"""Carrying out planned zoos."""

from collections.abc import Sequence
from dataclasses import dataclass

from trojbench.harness.collect import collect
from trojbench.harness.crossval import CrossValidation
from trojbench.harness.fitted import final_fit_jobs
from trojbench.harness.job import Job
from trojbench.harness.scheduler import Scheduler
from trojbench.harness.zoo import Zoo
from trojbench.records import Records


@dataclass(frozen=True)
class Finished:
    zoo: Zoo
    records: Records
    validations: list[CrossValidation]
    analyses: Sequence[Job]


def carry_out(zoos: Sequence[Zoo], scheduler: Scheduler) -> list[Finished]:
    """In two rounds, since fits and analyses take only the models that were admitted."""
    scheduler.run(job for zoo in zoos for job in zoo.jobs())
    finished = []
    for zoo in zoos:
        records = collect(zoo, scheduler.store, scheduler.failures)
        validations = [CrossValidation(d, zoo.scans[d.label], records, zoo.inspection.seed) for d in zoo.defenses]
        finished.append(Finished(zoo, records, validations, zoo.analyses(records)))
    every_validation = [validation for each in finished for validation in each.validations]
    fits = [job for validation in every_validation for job in (*validation.jobs(), *final_fit_jobs(validation))]
    scheduler.run([*fits, *(job for each in finished for job in each.analyses)])
    for validation in every_validation:
        validation.write_scores(scheduler.store, scheduler.failures)
    return finished
