"""Figures quoted from papers, beside the measured ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from trojbench.api.errors import InputError
from trojbench.report.formats import Cell, View
from trojbench.report.publish import Section, slug
from trojbench.toolkit.digits import with_interval, with_spread
from trojbench.toolkit.roc import CHANCE

COLUMNS = ("paper", "table", "dataset", "arch", "training", "goal", "attack", "defense", "measure", "value", "sd")
HEADER = ["Table", "Setting", "Attack", "Defense", "Measure", "Quoted", "Measured", "Measured on"]
NOTE = "Quoted figures are the paper's own, at its scale. They are never ranked with the measured ones."


def quoted_views(path: Path, sections: Sequence[Section]) -> list[View]:
    """A view for each paper, with the quotes for which some zoo has the same data, architecture, training and goal."""
    quotes = pd.read_csv(path, dtype=str, keep_default_na=False)
    if missing := [column for column in COLUMNS if column not in quotes]:
        raise InputError(f"{path} lacks the column {missing[0]}.")
    views = []
    for paper, own in quotes.groupby("paper", sort=False):
        if rows := [row for quote in own.itertuples() for section in sections for row in _beside(quote, section)]:
            views.append(View(f"quoted-{slug(paper)}", f"Beside the {paper}", NOTE, HEADER, rows))
    return views


def _beside(quote: Any, section: Section) -> Iterator[list[Cell]]:
    setting = section.zoo.protocol.model_dump(include={"dataset", "arch", "training", "goal"})
    if any(getattr(quote, name) != value for name, value in setting.items()):
        return
    table = section.tables[{"auc": "detection", "aiv": "aiv"}.get(quote.measure, "attacks")]
    for row in table.to_dict("records"):
        if (row["attack"], row.get("defense", "")) == (quote.attack, quote.defense) and quote.measure in row:
            if quote.measure == "auc":
                ours = with_interval(row["auc"], row["auc_low"], row["auc_high"], CHANCE)
            else:
                ours = with_spread(row[quote.measure], row.get(f"{quote.measure}_sd"))
            texts = quote.table, section.zoo.name, quote.attack, quote.defense, quote.measure.upper()
            theirs = f"{quote.value} ± {quote.sd}"
            yield [*map(Cell, texts), Cell(theirs), Cell(ours, command=row["command"]), Cell(section.scale)]
