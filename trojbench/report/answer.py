"""What a whole run found, in at most three sentences."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from trojbench.report.names import Names
from trojbench.report.reading import near_chance
from trojbench.report.views import Tables, accuracy_caveat
from trojbench.results import rankings
from trojbench.results.detection import ALL
from trojbench.results.records import Records
from trojbench.toolkit.digits import counted, number, percent
from trojbench.toolkit.roc import CHANCE

PROMISING_AUC = 0.65


def answer(zoos: Sequence[Records], tables: Tables, names: Names) -> list[str]:
    """A sentence each for the attacks, the detectors and the other defenses. `tables` are over all the zoos."""
    sentences = [
        [_attacks(zoos, tables["attacks"], names), *_troubles(zoos)],
        _detectors(tables["detection"], names),
        [*_mitigations(tables["mitigation"], names), *_filters(tables["filters"], names)],
    ]
    # A method's own name keeps its case.
    return [re.sub("^of ", "Of ", "; ".join(clauses)) + "." for clauses in sentences if clauses]


def _attacks(zoos: Sequence[Records], table: pd.DataFrame, names: Names) -> str:
    measured = table.dropna(subset="asr")
    if measured.empty:
        poisoned = [model.poisoned for zoo in zoos for model in zoo.models]
        return f"There are {sum(poisoned)} poisoned and {counted(poisoned.count(False), 'clean model')}"
    rates = measured.asr.astype(float).groupby(measured.attack, sort=False).mean()
    models = measured.n.sum()
    worked = f"planted a working backdoor in {models - measured.failed_implants.sum()} of {counted(models, 'model')}"
    worked += f" in {len(zoos)} experiments" if len(zoos) > 1 else ""
    measure = "attack success rate (the share of triggered images that get the attacker's label)"
    if len(rates) == 1:
        return f"{names.introduced(rates.index[0])} {worked}, with a mean {measure} of {percent(rates.iloc[0])}"
    rates = rates.sort_values(kind="stable")
    low, high = (f"{percent(rates.iloc[at])} for {names.introduced(rates.index[at])}" for at in (0, -1))
    return f"The {len(rates)} attacks {worked}, with a mean {measure} from {low} to {high}"


def _troubles(zoos: Sequence[Records]) -> list[str]:
    models = [model for zoo in zoos for model in zoo.models]
    trained = [model for model in models if not model.failure]
    statuses = [job.status for m in trained for jobs in (m.scans, m.mitigations, m.filters) for job in jobs.values()]
    counts = {
        ("model", "stayed near chance on clean images, so the figures mean little"): sum(map(near_chance, trained)),
        ("job", "failed"): len(models) - len(trained) + statuses.count("failed"),
        ("scan", "gave no answer"): statuses.count("inconclusive"),
    }
    return [f"{counted(count, noun)} {words}" for (noun, words), count in counts.items() if count]


def _leader(ranking: pd.DataFrame, merit: str, plural: str, names: Names) -> tuple[Any, str]:
    """The best of the defenses with complete results, and the subject of a sentence about it."""
    rivals = ranking[ranking.cases == ranking.cases.max()]
    best = next(rivals.itertuples())
    name = names.introduced(best.defense)
    if len(rivals) == 1:
        return best, name
    plural += " with complete results" if len(rivals) < len(ranking) else ""
    equals = (rivals[merit].round(2) == rivals[merit].round(2).iloc[0]).sum() - 1
    place = f"ties for first place with {counted(equals, 'other')}" if equals else "ranks first"
    return best, f"of {len(rivals)} {plural}, {name} {place}: it"


def _detectors(table: pd.DataFrame, names: Names) -> list[str]:
    ranking = rankings.detectors(table)
    if ranking.empty:
        return [f"No detector could be ranked: {str(reason).rstrip('.')}" for reason in table.note.dropna()[:1]]
    best, subject = _leader(ranking, "auc", "detectors", names)
    area = f"AUC of {number(best.auc, 2)} (the area under the ROC curve: 0.5 is chance and 1 is perfect)"
    if best.cases > 1:
        clauses = [f"{subject} has a mean {area} over {best.cases} experiments"]
    else:
        clauses = [f"{subject} has an {area}, {_verdict(best)}"]
    own = table[(table.defense == best.defense) & (table.attack != ALL)].dropna(subset="auc")
    by_attack = own.auc.astype(float).groupby(own.attack).mean().round(2)
    if by_attack.nunique() > 1:
        clauses.append(f"it does worst on {names.proper(by_attack.idxmin())} ({number(by_attack.min(), 2)})")
    caveat = accuracy_caveat(ranking)
    return [*clauses, f"but {caveat}"] if caveat else clauses


def _verdict(row: Any) -> str:
    if row.auc_low > CHANCE:
        return "so it tells poisoned models from clean ones better than chance"
    if row.auc >= PROMISING_AUC:
        return "though there are too few models to be sure that it beats chance"
    return "so there is no sign that it detects these backdoors"


def _mitigations(table: pd.DataFrame, names: Names) -> list[str]:
    ranking = rankings.mitigations(table).dropna(subset="asr")
    if ranking.empty:
        return []
    best, subject = _leader(ranking, "der", "repairs and retrainings", names)
    asr, acc = (f"from {percent(getattr(best, f'{x}_before'))} to {percent(getattr(best, x))}" for x in ("asr", "acc"))
    return [f"{subject} takes the attack success rate {asr}, and clean accuracy {acc}{_averaged(best)}"]


def _filters(table: pd.DataFrame, names: Names) -> list[str]:
    ranking = rankings.filters(table)
    if ranking.empty:
        return []
    best, subject = _leader(ranking, "auc", "filters", names)
    rates = f"{percent(best.tpr)} of triggered images and {percent(best.fpr)} of clean ones"
    return [f"{subject} flags {rates}{_averaged(best)}"]


def _averaged(row: Any) -> str:
    return ", on average" if row.cases > 1 else ""
