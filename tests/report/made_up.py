"""Records of runs that would take too long to make."""

import random

from trojbench.config import registry
from trojbench.results.records import (
    FilterRecord,
    MitigationRecord,
    ModelRecord,
    Protocol,
    Records,
    Run,
    ScanRecord,
)


def large_zoo(attacks=24, detectors=40, repairs=12, filters=12, models=3):
    """With the built-in attacks' names, a model that failed, failed scans and inconclusive ones."""
    rng = random.Random(0)
    attacks = registry.names("attacks")[:attacks]
    kinds = {f"detector-{n}": "detector" for n in range(detectors)}
    kinds |= {f"repair-{n}": "repair" for n in range(repairs)} | {f"filter-{n}": "input-filter" for n in range(filters)}

    def model(attack, seed):
        poisoned = attack != "clean"
        record = ModelRecord(model=f"{attack}-{seed}", attack=attack, poisoned=poisoned, group=str(seed), target=1)
        record.measures = {"acc": rng.uniform(0.9, 0.92)}
        if poisoned:
            record.measures |= {"asr": rng.uniform(0.6, 1), "asr_clean": 0.01, "l2": rng.uniform(1, 5), "psnr": 25}
        for at, (name, kind) in enumerate(kinds.items()):
            rate, seconds = rng.random(), rng.uniform(0.1, 300)
            if kind == "detector":
                index = rng.uniform(0, 9)
                score = rng.gauss(poisoned * at / 10)
                record.scans[name] = ScanRecord(score=score, target=1, aiv=index, index=index, seconds=seconds)
            elif kind == "repair":
                record.mitigations[name] = MitigationRecord(acc=0.88, asr=rate, ra=1 - rate, seconds=seconds)
            elif poisoned:
                record.filters[name] = FilterRecord(auc=rate, tpr=rate, fpr=0.05, seconds=seconds)
        if attack == attacks[0]:
            reason = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (16x4096 and 512x10) in a/net.py"
            record.scans["detector-0"] = ScanRecord(status="failed", reason=reason)
            record.scans["detector-1"] = ScanRecord(status="inconclusive", reason="no class stands out")
        return record

    records = [model(attack, seed) for attack in (*attacks, "clean") for seed in range(models)]
    failed = records[models]
    failed.failure, failed.admitted, failed.measures = "out of memory", False, {}
    for jobs in (failed.scans, failed.mitigations, failed.filters):
        jobs |= {name: type(job)(status="failed", reason=failed.failure) for name, job in jobs.items()}
    return Records(
        name="cifar10 resnet18 standard all-to-one",
        protocol=Protocol(dataset="cifar10", data_digest="", arch="resnet18", training="standard", goal="all-to-one"),
        methods={attack: {} for attack in attacks} | {name: {"kind": kind} for name, kind in kinds.items()},
        runs=[Run(command="run", settings={"attack": attacks, "defense": list(kinds)}, versions={})],
        models=records,
    )
