"""Tables that fit a two-column paper as they are. A large one is turned or split into several."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from trojbench.report.formats import Cell, View, fitting
from trojbench.report.latex_text import breakable, escape, pieces, width

# In points. The page is the smallest of the usual templates: ACL's width and the article class's height.
COLUMN_WIDTH, PAGE_WIDTH, PAGE_HEIGHT = 218, 450, 530
FONT_SIZE, LINE_HEIGHT, GAP = 8, 9.5, 6
CAPTION_FONT_SIZE, CAPTION_LINE_HEIGHT = 11, 13.6
WIDEST_CELLS = (130, 75)
"""Longer text wraps. The second is for when that saves a table from being split."""
BOLD = 1.16
"""How much wider bold text is."""

LONGEST_CELL, LONGEST_CAPTION = 150, 800
"""In characters. A table cannot run over a page, so longer text is cut."""
FLOATS_AT_ONCE = 16
"""LaTeX stops if too many tables wait for a page."""
ASIDE = re.compile(r" (?=[(\[])")
MARKS = {"": "{}", "best": r"\textbf{{{}}}", "tied": r"\textit{{{}}}"}


@dataclass(frozen=True)
class Part:
    """What one `table` environment holds."""

    header: list[str]
    rows: list[list[Cell]]
    widths: list[float]


def to_latex(view: View, label: str) -> str:
    """Needs only the booktabs package."""
    rows = [[replace(cell, text=_cut(cell.text, LONGEST_CELL)) for cell in row] for row in view.rows]
    view = replace(view, header=[_cut(name, LONGEST_CELL) for name in view.header], rows=rows)
    caption = _cut(f"{view.title}. {view.note}", LONGEST_CAPTION)
    forms = [view, _turned(view), _stacked(view), _stacked(_turned(view))] if view.across else [view]
    parts = min((list(_split(form, caption, widest)) for widest, form in product(WIDEST_CELLS, forms)), key=len)
    lines = [r"% Needs \usepackage{booktabs}"]
    for number, part in enumerate(parts, 1):
        if number == 1:
            lines += _table(part, f"{caption} Part 1 of {len(parts)}." if parts[1:] else caption, label)
        else:
            lines += _table(part, f"{view.title}. Part {number} of {len(parts)}.", f"{label}-{number}")
        lines += [r"\clearpage"] if number % FLOATS_AT_ONCE == 0 else []
    return "\n".join(lines) + "\n"


def _cut(text: str, most: int) -> str:
    """By the length as it is set, which for a character without a glyph is that of its code point."""
    text = "".join(pieces(text))
    return text if len(text) <= most else f"{text[:most]}..."


def _turned(view: View) -> View:
    header = [view.across, *(row[0].text for row in view.rows)]
    rows = [[Cell(name), *(row[at] for row in view.rows)] for at, name in enumerate(view.header) if at]
    return replace(view, header=header, rows=rows)


def _stacked(view: View) -> View:
    """With each interval or test on a line under its value."""
    return replace(
        view, rows=[[row[0], *(replace(c, text=ASIDE.sub("\n", c.text, 1)) for c in row[1:])] for row in view.rows]
    )


def _paragraphs(cell: Cell) -> list[Cell]:
    """Only the first has the cell's mark."""
    first, *rest = cell.text.split("\n")
    return [Cell(first, cell.mark), *map(Cell, rest)]


def _points(text: str, mark: str = "") -> float:
    return FONT_SIZE * width(text) * (BOLD if mark == "best" else 1)


def _lines(cell: Cell, room: float) -> int:
    lengths = ([_points(piece, each.mark) for piece in pieces(each.text)] for each in _paragraphs(cell))
    return sum(len(fitting(each, room)) or 1 for each in lengths)


def _column_width(name: str, cells: Sequence[Cell], widest: float) -> float:
    """A header wraps to suit its cells, on about three lines at most."""
    cells = [paragraph for cell in cells for paragraph in _paragraphs(cell)]
    whole = max([_points(name) / 3, *(_points(cell.text, cell.mark) for cell in cells)])
    unbreakable = (_points(piece, cell.mark) for cell in (Cell(name), *cells) for piece in pieces(cell.text))
    return math.ceil(max([min(whole, widest), *unbreakable]))


def _fits_a_column(widths: Sequence[float]) -> bool:
    return sum(widths) + GAP * (len(widths) - 1) <= COLUMN_WIDTH


def _split(view: View, caption: str, widest: float) -> Iterator[Part]:
    """Each part repeats the header and the columns that name a row."""
    widths = [_column_width(name, [row[at] for row in view.rows], widest) for at, name in enumerate(view.header)]
    room = PAGE_WIDTH - sum(widths[: view.keys]) - GAP * (view.keys - 1)
    groups = _even([each + GAP for each in widths[view.keys :]], room) or [range(0)]
    columns = [[*range(view.keys), *(view.keys + at for at in group)] for group in groups]

    def height(row: Sequence[Cell]) -> float:
        return LINE_HEIGHT * max(map(_lines, row, widths, strict=True)) + 1

    narrow = _fits_a_column([widths[at] for at in columns[0]])
    caption_lines = 3 + CAPTION_FONT_SIZE * width(caption) // (COLUMN_WIDTH if narrow else PAGE_WIDTH)
    room = PAGE_HEIGHT - CAPTION_LINE_HEIGHT * caption_lines - height([Cell(name) for name in view.header])
    for rows, kept in product(_even(list(map(height, view.rows)), room) or [range(0)], columns):
        cells = [[view.rows[row][at] for at in kept] for row in rows]
        yield Part([view.header[at] for at in kept], cells, [widths[at] for at in kept])


def _even(sizes: Sequence[float], room: float) -> list[range]:
    """As few groups as fit, without a last one that is nearly empty."""
    fewest = len(fitting(sizes, room))
    tries = (fitting(sizes, room * percent / 100) for percent in range(50, 101, 5))
    return next(groups for groups in tries if len(groups) == fewest)


def _set(cell: Cell, room: float, anchor: str) -> str:
    if _lines(cell, room) == 1:
        return MARKS[cell.mark].format(escape(cell.text))
    text = r"\par ".join(MARKS[each.mark].format(breakable(each.text)) for each in _paragraphs(cell))
    return rf"\parbox[{anchor}]{{{room}pt}}{{\raggedright\strut {text}\strut}}"


def _table(part: Part, caption: str, label: str) -> list[str]:
    def line(cells: Sequence[Cell], anchor: str) -> str:
        return " & ".join(_set(cell, room, anchor) for cell, room in zip(cells, part.widths, strict=True)) + r" \\"

    environment = "table" if _fits_a_column(part.widths) else "table*"
    return [
        rf"\begin{{{environment}}}[tp]",
        rf"\caption{{{breakable(caption)}}}",
        rf"\label{{tab:{label}}}\smallskip",
        rf"\centering\fontsize{{{FONT_SIZE}}}{{{LINE_HEIGHT}}}\selectfont\setlength{{\tabcolsep}}{{{GAP // 2}pt}}",
        rf"\begin{{tabular}}{{@{{}}{'l' * len(part.header)}@{{}}}}",
        r"\toprule",
        line([Cell(name) for name in part.header], "b"),
        r"\midrule",
        *(line(row, "t") for row in part.rows),
        r"\bottomrule",
        r"\end{tabular}",
        rf"\end{{{environment}}}",
    ]
