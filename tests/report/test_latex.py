"""The LaTeX tables, compiled as a user would."""

import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import large_zoo

from trojbench.report.formats import Cell, View, fitting
from trojbench.report.latex import to_latex
from trojbench.report.latex_text import escape
from trojbench.report.publish import Report

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
PAGES = {
    "article": r"\documentclass[twocolumn]{article}",
    "narrow, in a larger font": r"\documentclass[twocolumn,11pt]{article}\textwidth=455pt\columnsep=17pt",
}


def complaints(folder, tables, preamble=PAGES["article"]):
    """LaTeX's own, about errors, about what runs off the page, and about labels."""
    body = "\n".join(f"Text.\n{table}\\clearpage" for table in tables)
    text = f"{preamble}\\usepackage{{booktabs}}\n\\begin{{document}}\n{body}\n\\end{{document}}\n"
    (folder / "paper.tex").write_text(text, encoding="utf-8")
    subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=folder, capture_output=True)
    log = (folder / "paper.log").read_text(errors="replace")
    assert "Output written on paper.pdf" in log
    return re.findall(r"^(?:!|Overfull|LaTeX Warning: Float too large|Missing character).*", log, re.MULTILINE)


@pytest.fixture(scope="module")
def tables():
    files = Report("", [large_zoo(detectors=14, repairs=3, filters=3)]).files()
    return {name.removeprefix("tables/"): text for name, text in files.items() if name.endswith(".tex")}


@needs_latex
@pytest.mark.parametrize("preamble", PAGES.values(), ids=PAGES)
def test_every_table_of_a_large_run_fits_a_two_column_paper(tables, tmp_path, preamble):
    assert len(tables) >= 10
    assert complaints(tmp_path, tables.values(), preamble) == []


@needs_latex
def test_a_table_that_runs_off_the_page_is_noticed(tmp_path):
    table = to_latex(View("t", "Title", "", ["x", "y"], [[Cell("a"), Cell("b")]]), "t")
    assert complaints(tmp_path, [table.replace("a & b", "wide " * 40)])


@needs_latex
def test_odd_names_compile_and_fit(tmp_path):
    names = [
        "ε = 0.1, Δλ",
        "攻撃 🙂",
        "Müller's Ångström þ ą",
        "W" * 400,
        'a_b&c%d$e#f{g}~^\\<>|[*"',
        "\0\x1b\n\nx",
        "m " * 200,
    ]
    rows = [[Cell(name), Cell(name), Cell(name, "best")] for name in names]
    views = [View("t", name, name, [name, name, "z"], rows, keys=2) for name in names]
    assert complaints(tmp_path, [to_latex(view, f"t{n}") for n, view in enumerate(views)]) == []


def test_tables_have_a_caption_their_own_labels_proper_names_and_a_best_value(tables):
    labels = [label for text in tables.values() for label in re.findall(r"\\label\{(.*?)\}", text)]
    assert len(labels) == len(set(labels)) == "".join(tables.values()).count(r"\caption")
    assert "Attacks: CIFAR-10, ResNet18, standard training, all-to-one." in tables["attacks.tex"]
    assert "ASR: attack success rate" in tables["attacks.tex"]
    for name in ("acc", "asr", "attacks", "auc", "detection", "aiv", "mitigation", "filters"):
        assert "BadNets" in tables[f"{name}.tex"] and "\nbadnet" not in tables[f"{name}.tex"]
        assert r"\textbf{" in tables[f"{name}.tex"]


def test_splitting_loses_no_cell_and_repeats_the_names():
    rows = [[Cell(f"row{r}"), *(Cell(f"{r}x{c}") for c in range(30))] for r in range(90)]
    text = to_latex(View("t", "Title", "", ["Name", *(f"col{c}" for c in range(30))], rows), "t")
    found = []
    for part in text.split(r"\toprule")[1:]:
        header, *lines = (line.removesuffix(r" \\").split(" & ") for line in part.splitlines() if " & " in line)
        found += [(line[0], name, cell) for line in lines for name, cell in zip(header[1:], line[1:], strict=True)]
    assert sorted(found) == sorted((f"row{r}", f"col{c}", f"{r}x{c}") for r in range(90) for c in range(30))


def test_one_long_line_is_turned(tables):
    assert tables["asr.tex"].count(r"\begin{table") == 1 and "\nBadNets & " in tables["asr.tex"]


@given(st.text(alphabet="ab\\{}$&#%_^~<>[]\n", max_size=12))
def test_no_text_is_read_as_latex(text):
    commands = r"\\[&%$#_{}]|\\text(backslash|asciitilde|asciicircum|less|greater)\{\}|\{[\[\]]\}"
    assert re.sub(commands, "", escape(text)).strip("ab ") == ""


@given(st.lists(st.integers(1, 12)), st.integers(1, 20))
def test_groups_hold_every_item_once_and_are_as_full_as_fits(sizes, room):
    groups = fitting(sizes, room)
    assert [at for group in groups for at in group] == list(range(len(sizes)))
    for group in groups:
        assert len(group) == 1 or sum(sizes[group.start : group.stop]) <= room
        assert group.stop == len(sizes) or sum(sizes[group.start : group.stop + 1]) > room
