"""The two shapes of a table for people, with the best values marked and the abbreviations spelt out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from trojbench.report.formats import Cell, View
from trojbench.report.names import measures_in, spelt_out
from trojbench.results.detection import ALL

Column = Callable[[Any], str]
Best = Callable[[Sequence[float]], float]
"""`max` or `min`."""


def marked(cells: Sequence[Cell], best: Best = max) -> list[Cell]:
    """By the number with which each cell starts, as it is printed. If all are equal, none is the best."""
    values = [float(cell.text.split()[0].rstrip("†")) if cell.text[:1] not in ("", " ") else None for cell in cells]
    numbers = list({value for value in values if value is not None})
    if len(numbers) < 2:
        return list(cells)
    return [replace(c, mark="best") if value == best(numbers) else c for c, value in zip(cells, values, strict=True)]


def explained(view: View) -> View:
    return replace(view, note=f"{view.note} {spelt_out(measures_in(view.title, view.note, *view.header))}".strip())


def listing(
    name: str,
    title: str,
    note: str,
    table: pd.DataFrame,
    columns: Mapping[str, Column],
    best: Mapping[str, Best] = {},
) -> View:
    """A line for each row of `table`, without the empty columns. Defenses compete within each attack."""
    rows = list(table.itertuples())
    cells = {h: [Cell(text(row), command=getattr(row, "command", "")) for row in rows] for h, text in columns.items()}
    cells = {header: column for header, column in cells.items() if any(cell.text for cell in column)}
    contests = table.groupby("attack").indices.values() if "Defense" in cells else [range(len(rows))]
    for header in best.keys() & cells.keys():
        for contest in contests:
            for at, cell in zip(contest, marked([cells[header][at] for at in contest], best[header]), strict=True):
                cells[header][at] = cell
    lines = [list(line) for line in zip(*cells.values(), strict=True)]
    if any(cell.mark for line in lines for cell in line):
        note += " Bold: the best for each attack." if "Defense" in cells else " Bold: the best."
    keys = 2 if list(cells)[:2] in (["Attack", "Defense"], ["Attack", "Method"]) else 1
    return explained(View(name, title, note, list(cells), lines, keys))


def attack_order(table: pd.DataFrame) -> list[str]:
    return sorted(table.sort_index().attack.unique(), key=lambda attack: attack != ALL)


def matrix(name: str, title: str, note: str, table: pd.DataFrame, text: Column) -> View:
    """Defenses by attacks, in the order of `table`."""
    cells = {(row.defense, row.attack): Cell(text(row), command=row.command) for row in table.itertuples()}
    attacks, defenses = attack_order(table), list(table.defense.unique())
    columns = [marked([cells.get((defense, attack), Cell("")) for defense in defenses]) for attack in attacks]
    rows = [list(row) for row in zip(map(Cell, defenses), *columns, strict=True)]
    note += " Bold: the highest for each attack." if any(cell.mark for row in rows for cell in row) else ""
    return explained(View(name, title, note, ["Defense", *attacks], rows, across="Attack"))
