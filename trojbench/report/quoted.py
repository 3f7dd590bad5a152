"""Figures quoted from papers, beside the measured ones."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from trojbench.report.formats import Cell, View
from trojbench.report.layouts import Column, explained, listing
from trojbench.report.publish import Section, slug
from trojbench.report.standings import FILTERING, MITIGATION
from trojbench.report.views import ATTACK_COLUMNS
from trojbench.results import rankings
from trojbench.toolkit.digits import number, with_interval, with_spread
from trojbench.toolkit.roc import CHANCE
from trojbench.toolkit.tables import read_table

COLUMNS = ("paper", "table", "dataset", "arch", "training", "goal", "attack", "defense", "measure", "value", "sd")
HEADER = ["Table", "Setting", "Attack", "Defense", "Measure", "Quoted", "Measured", "Measured on"]
NOTE = "Quoted figures are the paper's own, at its scale. They are never ranked with the measured ones."


def quoted_views(path: Path, sections: Sequence[Section]) -> list[View]:
    """A view for each paper, with the quotes for which some zoo has the same data, architecture, training and goal."""
    views, quotes = [], _read(path, COLUMNS, "variant")
    # A variant, such as "rate 0.1", ends the name of the experiments that its quotes are for.
    variants = [max((v for v in quotes.variant if s.zoo.name.endswith(v)), key=len, default="") for s in sections]
    for paper, own in quotes.groupby("paper", sort=False):
        pairs = [(q, s) for q in own.itertuples() for s, v in zip(sections, variants, strict=True) if v == q.variant]
        if rows := [row for pair in pairs for row in _beside(*pair)]:
            views.append(explained(View(f"quoted-{slug(paper)}", f"Beside the {paper}", NOTE, HEADER, rows, keys=2)))
    return views


def published_view(path: Path, sections: Sequence[Section]) -> View:
    """Every attack of a suite in one table, with a published ASR from whatever setting its paper had."""
    quotes = {quote.attack: quote for quote in _read(path, ("attack", "asr", "source")).itertuples()}
    table = pd.concat([s.tables["attacks"].assign(experiment=s.zoo.name) for s in sections], ignore_index=True)
    columns: dict[str, Column] = {
        **{name: ATTACK_COLUMNS[name] for name in ("Attack", "n", "ACC", "Controls' ACC", "ASR", "ASR on control")},
        "Published ASR": lambda row: getattr(quotes.get(row.attack), "asr", ""),
        "Published by": lambda row: getattr(quotes.get(row.attack), "source", ""),
        "Stronger than published": lambda row: row.stronger,
        "Experiment": lambda row: row.experiment,
    }
    note = "Mean ± SD over models. The published figures come from other networks and far longer trainings."
    return listing("published", "Beside the published figures", note, table, columns)


def published_defense_views(path: Path, tables: Mapping[str, pd.DataFrame]) -> Iterator[View]:
    """Each defense's means over all of a suite's attacks, with published figures from whatever setting those had."""
    quotes = {quote.defense: quote for quote in _read(path, ("defense", "figures", "source")).itertuples()}
    note = (
        "Means over the suite's attacks. A method that met fewer attacks is not comparable, and comes later. "
        "The published figures come from other networks and attacks, and mostly from more clean images."
    )
    for name, title, rank, measures in (
        ("mitigation", "Repairs and retraining", rankings.mitigations, MITIGATION),
        ("filters", "Filters", rankings.filters, FILTERING),
    ):
        if len(table := tables[name]):
            ranked = pd.concat([rank(table[table.kind == kind]).assign(kind=kind) for kind in table.kind.unique()])
            columns: dict[str, Column] = {
                "Method": lambda row: row.defense,
                "Kind": lambda row: row.kind,
                "Attacks": lambda row: str(row.cases),
                **measures,
                "Seconds": lambda row: number(row.seconds, 1),
                "Published": lambda row: getattr(quotes.get(row.defense), "figures", ""),
                "Published by": lambda row: getattr(quotes.get(row.defense), "source", ""),
            }
            yield listing(f"published-{name}", f"{title}, beside the published figures", note, ranked, columns)


def _read(path: Path, columns: Sequence[str], *optional: str) -> pd.DataFrame:
    return pd.DataFrame([row.cells for row in read_table(path, columns)], columns=[*columns, *optional]).fillna("")


def _beside(quote: Any, section: Section) -> Iterator[list[Cell]]:
    setting = section.zoo.protocol.model_dump(include={"dataset", "arch", "training", "goal"})
    if any(getattr(quote, name) != value for name, value in setting.items()):
        return
    table = section.tables[{"auc": "detection", "accuracy": "detection", "aiv": "aiv"}.get(quote.measure, "attacks")]
    for row in table.to_dict("records"):
        if (row["attack"], row.get("defense", "")) == (quote.attack, quote.defense) and quote.measure in row:
            if quote.measure == "auc":
                ours = with_interval(row["auc"], row["auc_low"], row["auc_high"], CHANCE)
            else:
                ours = with_spread(row[quote.measure], row.get(f"{quote.measure}_sd"))
            texts = quote.table, section.zoo.name, quote.attack, quote.defense, quote.measure.upper()
            theirs = f"{quote.value} ± {quote.sd}"
            yield [*map(Cell, texts), Cell(theirs), Cell(ours, command=row["command"]), Cell(section.scale)]
