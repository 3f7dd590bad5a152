"""Tables as CSV, Markdown and LaTeX. Users' text stays text in each."""

import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "\n": " ",
}


@dataclass(frozen=True)
class Cell:
    text: str
    bold: bool = False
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
    rows = [[f"**{markdown_text(c.text)}**" if c.bold else markdown_text(c.text) for c in row] for row in view.rows]
    lines = [[markdown_text(name) for name in view.header], ["---"] * len(view.header), *rows]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"### {markdown_text(view.title)}\n\n{markdown_text(view.note)}\n\n{table}"


def to_latex(view: View) -> str:
    def escape(text: str) -> str:
        return text.translate(str.maketrans(LATEX))

    def line(cells: list[Cell]) -> str:
        return " & ".join(rf"\textbf{{{escape(c.text)}}}" if c.bold else escape(c.text) for c in cells) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{escape(view.title)}. {escape(view.note)}}}",
        rf"\begin{{tabular}}{{{'l' * len(view.header)}}}",
        r"\toprule",
        line([Cell(name) for name in view.header]),
        r"\midrule",
        *map(line, view.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


WRITERS = {"csv": view_to_csv, "md": to_markdown, "tex": to_latex}
