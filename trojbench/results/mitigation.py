"""The statistics of the defenses that make a model or score images."""

from collections.abc import Callable, Iterator
from typing import Any

from trojbench.results import means
from trojbench.results.detection import Row
from trojbench.results.records import CLEAN, ModelRecord, Records


def der(acc_before: float, asr_before: float, acc: float, asr: float) -> float:
    """BackdoorBench's defense effectiveness rating. Doing nothing scores 0.5."""
    return (max(0, asr_before - asr) - max(0, acc_before - acc) + 1) / 2


def mitigation_rows(zoo: Records) -> Iterator[Row]:
    def measures(model: ModelRecord, after: Any) -> Row:
        before: Any = {"acc_before": model.measures["acc"], "asr_before": model.measures.get("asr")}
        rating = der(before["acc_before"], before["asr_before"] or 0, after.acc, after.asr or 0)
        return before | dict(after) | {"der": rating}

    return _rows(zoo, "mitigations", [*zoo.attacks, CLEAN], measures)


def filter_rows(zoo: Records) -> Iterator[Row]:
    return _rows(zoo, "filters", zoo.attacks, lambda model, found: dict(found) | {"asr": model.measures.get("asr")})


def _rows(zoo: Records, field: str, attacks: list[str], measures: Callable[[ModelRecord, Any], Row]) -> Iterator[Row]:
    """Means and SDs over the models on which a defense ran to its end."""
    for attack in attacks:
        held = [(model, getattr(model, field)) for model in zoo.models if model.attack == attack]
        for defense in dict.fromkeys(name for _, records in held for name in records):
            tried = [(model, records[defense]) for model, records in held if defense in records]
            done = [measures(model, record) for model, record in tried if record.status == "ok"]
            row = {
                "attack": attack,
                "defense": defense,
                "kind": zoo.methods.get(defense, {}).get("kind"),
                "n": len(done),
                "failed": sum(record.status == "failed" for _, record in tried),
                "note": next((record.reason for _, record in tried if record.reason), None),
            }
            for name in done[0] if done else ():
                values = [each[name] for each in done if isinstance(each[name], int | float)]
                row |= {name: means.mean(values), f"{name}_sd": means.spread(values)}
            yield row
