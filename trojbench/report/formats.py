"""Tables for people, and their CSV and Markdown. Users' text stays text in each."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import pandas as pd


@dataclass(frozen=True)
class Cell:
    text: str
    mark: Literal["", "best", "tied"] = ""
    """`tied`: a test cannot tell it from the best."""
    command: str = ""
    """What reproduces it."""


@dataclass(frozen=True)
class View:
    """A table for people to read."""

    name: str
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]
    keys: int = 1
    """How many columns name a row."""
    across: str = ""
    """What the other columns are, if they are all of one kind, such as attacks."""


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    files: dict[str, bytes]
    """By suffix."""


def fitting(sizes: Sequence[float], room: float) -> list[range]:
    """Consecutive groups, each as long as fits. An item that is larger than the room stands alone."""
    starts, used = [], math.inf
    for at, size in enumerate(sizes):
        if used + size > room:
            starts.append(at)
            used = 0
        used += size
    return [range(*ends) for ends in pairwise([*starts, len(sizes)])]


def _defuse(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not re.fullmatch(r"[-+]?[\d.]+( [\[±][-+\d., \]]+)?", value) else value


def to_csv(table: pd.DataFrame) -> str:
    text = {
        name: table[name].map(_defuse)
        for name in table
        if pd.api.types.is_string_dtype(table[name].dropna().infer_objects())
    }
    return table.assign(**text).rename(columns=_defuse).to_csv(index=False, float_format="%.8g", lineterminator="\n")


def view_to_csv(view: View) -> str:
    return to_csv(pd.DataFrame([[cell.text for cell in row] for row in view.rows], columns=view.header))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_<>|&#~$]|\](?=[(\[]))", r"\\\1", text).replace("\n", " ")


def to_markdown(view: View) -> str:
    forms = {"": "{}", "best": "**{}**", "tied": "*{}*"}
    rows = [[forms[cell.mark].format(markdown_text(cell.text)) for cell in row] for row in view.rows]
    lines = [[markdown_text(name) for name in view.header], ["---"] * len(view.header), *rows]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"### {markdown_text(view.title)}\n\n{markdown_text(view.note)}\n\n{table}"
