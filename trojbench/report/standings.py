"""The leaderboards' front page: each kind of defense ranked, with its cost."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from trojbench.report.formats import View
from trojbench.report.layouts import Best, Column, listing
from trojbench.report.names import dataset_name, installed, setting
from trojbench.report.publish import Report, Section, slug
from trojbench.report.views import accuracy_caveat, auc_with_interval
from trojbench.results import rankings
from trojbench.toolkit.digits import counted, number

DATA_SETS_SHOWN = 2


class Contest(NamedTuple):
    heading: str
    table: str
    rank: Callable[[pd.DataFrame], pd.DataFrame]
    columns: Mapping[str, Column]


def _rate(name: str) -> Column:
    return lambda row: number(getattr(row, name), 2)


RATES = {"TPR": _rate("tpr"), "FPR": _rate("fpr")}
DETECTION = {"AUC [95%]": auc_with_interval, **RATES}
FILTERING = {"AUC": _rate("auc"), **RATES}
MITIGATION = {"DER": _rate("der"), "ASR": _rate("asr"), "ACC": _rate("acc"), "ACC before": _rate("acc_before")}
CONTESTS = {
    "detector": Contest("Detectors", "detection", rankings.detectors, DETECTION),
    "repair": Contest("Repairs", "mitigation", rankings.mitigations, MITIGATION),
    "input-filter": Contest("Input filters", "filters", rankings.filters, FILTERING),
    "data-filter": Contest("Data filters", "filters", rankings.filters, FILTERING),
    "robust-training": Contest("Robust training", "mitigation", rankings.mitigations, MITIGATION),
}
BEST: dict[str, Best] = {"AUC [95%]": max, "AUC": max, "DER": max, "Seconds": min}


@dataclass(frozen=True)
class Standing:
    view: View
    place: Path
    """The folder of the suite that it comes from."""


def standings(reports: Mapping[Path, Report]) -> Iterator[Standing]:
    """Zoos are never pooled. For a kind and a data set, the one with the most defenses and attacks stands."""
    for kind, contest in CONTESTS.items():
        entries = [
            (ranking, place, section)
            for place, report in reports.items()
            for section in report.sections
            if len(ranking := _ranking(kind, contest, section))
        ]
        entries.sort(key=lambda entry: len(entry[0]) * len(entry[2].zoo.attacks), reverse=True)
        by_data: dict[str, Standing] = {}
        for ranking, place, section in entries:
            if len(by_data) < DATA_SETS_SHOWN and (data := section.zoo.protocol.dataset) not in by_data:
                by_data[data] = Standing(_view(contest, ranking, section), place)
        yield from by_data.values()


def _ranking(kind: str, contest: Contest, section: Section) -> pd.DataFrame:
    table = section.tables[contest.table]
    return contest.rank(table[table.kind == kind] if "kind" in table else table)


def _view(contest: Contest, ranking: pd.DataFrame, section: Section) -> View:
    zoo = section.zoo
    remarks = {
        "Measured at an earlier version": [
            name
            for name in ranking.defense
            if zoo.methods.get(name, {}).get("version", 1) < installed(name).get("version", 1)
        ],
        "Without a result on some attack": list(ranking.defense[ranking.cases < ranking.cases.max()]),
    }
    attacks = len(zoo.attacks) if contest.table == "detection" else ranking.cases.max()
    columns: dict[str, Column] = {
        "Method": lambda row: section.names.proper(row.defense),
        "Name": lambda row: row.defense,
        **contest.columns,
        "Seconds": lambda row: number(row.seconds, 1),
    }
    caveat = accuracy_caveat(ranking) if contest.table == "detection" else ""
    note = f"Note that {caveat}. " * bool(caveat)
    note += f"{', '.join(setting(zoo))}; {counted(attacks, 'attack')}; {section.scale}. Seconds are for one model."
    note += "".join(f" {remark}: {', '.join(names)}." for remark, names in remarks.items() if names)
    title = f"{contest.heading} on {dataset_name(zoo.protocol.dataset)}"
    return listing(f"ranking-{slug(title)}", title, note, ranking, columns, BEST)
