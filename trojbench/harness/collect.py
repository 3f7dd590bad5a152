"""Filling a zoo's records from the store."""

from collections.abc import Mapping

from trojbench.harness.detect import Scan
from trojbench.harness.job import Job
from trojbench.harness.store import Store
from trojbench.harness.train import Train
from trojbench.harness.zoo import Member, Zoo
from trojbench.records import ModelRecord, PruningPoint, Records, ScanRecord
from trojbench.spec import FAILED_IMPLANT_BELOW


def collect(zoo: Zoo, store: Store, failures: Mapping[str, str]) -> Records:
    """Learnt detectors' scans have no score yet."""
    records = zoo.blank_records()
    for number, (member, record) in enumerate(zip(zoo.members, records.models, strict=True)):
        record.failure = failures.get(member.measure.key)
        record.admitted = False
        if not record.failure:
            _fill(record, member, store, zoo.protocol.rules)
        for job in member.prunings:
            if job.key not in failures:
                record.pruning += [PruningPoint(**point) for point in store.result(job.key)["curve"]]
        for label, jobs in zoo.scans.items():
            record.scans[label] = _scan(jobs[number], record, store, failures)
    return records


def _fill(record: ModelRecord, member: Member, store: Store, rules: Mapping[str, float]) -> None:
    made = store.record(member.model.key)
    measures = made["result"] | store.result(member.measure.key)
    if isinstance(job := member.model, Train):
        measures["precision"] = (job if job.trains or not job.start else job.start).precision
    record.source, record.target = measures.pop("source", record.source), measures.pop("target", record.target)
    record.measures, record.hardware = measures, made["hardware"]
    implanted = "asr" not in measures or (measures["asr"] or 0) >= rules.get("admit_asr", FAILED_IMPLANT_BELOW)
    record.admitted = implanted and measures["acc"] >= rules.get("admit_acc", 0)


def _scan(job: Job, model: ModelRecord, store: Store, failures: Mapping[str, str]) -> ScanRecord:
    if reason := failures.get(job.key):
        return ScanRecord(status="failed", reason=reason)
    if not isinstance(job, Scan):
        return ScanRecord()
    result = store.result(job.key)
    if result["inconclusive"]:
        return ScanRecord(status="inconclusive", reason=result["inconclusive"], seconds=result["seconds"])
    indices = dict(enumerate(result["indices"] or []))
    return ScanRecord(
        score=None if result["groups"] else result["score"],  # Version 0.1 stored a score beside features.
        target=result["target"],
        seconds=result["seconds"],
        aiv=indices.get(model.target) if model.poisoned and model.target is not None else None,
        index=indices.get(result["target"]),
        parts=result["parts"],
    )
