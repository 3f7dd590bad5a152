"""The HTML pages, as a user meets them."""

import re

import pytest
from browser import CHROMIUM, CONTROL, chromium
from made_up import large_zoo
from test_records import zoo

from trojbench.report.page import _PAGES
from trojbench.report.plots import heat_map
from trojbench.report.publish import Report
from trojbench.results.records import PruningPoint, Run, merge

FOCUS = "document.activeElement.textContent"
BARS = """{% extends "base.html" %}{% block content %}<table>
<thead><tr><th>Name</th><th>Score</th><th>Bar</th></tr></thead><tbody>
<tr><td>net-10</td><td>9.5 [1, 20]</td><td data-sort="1e-3"><div></div></td></tr>
<tr><td>net-9</td><td></td><td data-sort="0.5"><div></div></td></tr>
<tr><td>net-2</td><td>10</td><td></td></tr>
<tr><td>net-1</td><td>-3</td><td data-sort="0"><div></div></td></tr>
</tbody></table>{% endblock %}"""

NAMES_IN_VIEW = """{
  const table = document.querySelector('[aria-label="%s"]'), box = table.parentNode;
  box.scrollIntoView();
  box.scrollTo(1e6, 1e6);
  const row = table.rows[table.rows.length - 1], last = row.cells.length - 1;
  [...row.querySelectorAll("th"), table.rows[0].cells[last], row.cells[last]].every((cell) => {
    const place = cell.getBoundingClientRect();
    return cell.contains(document.elementFromPoint(place.right - 3, place.bottom - 3));
  }) && box.scrollLeft + box.scrollTop > 0;
}"""


@pytest.fixture(scope="module")
def report():
    """No `ref` model was admitted, and detector `c` never met `ref`."""
    implanted = zoo(detectors="abc", pruning=[PruningPoint(method="layer", ratio=0.5, acc=0.9, asr=1)])
    failed = zoo(detectors="ab")
    for model in failed.models[:2]:
        model.model, model.attack, model.admitted = f"ref-{model.group}", "ref", False
    for model in implanted.models:
        model.scans["a"].unseen["badnet"] = 0.0
    implanted.runs = [Run(command="run", settings={"attack": ["badnet", "ref"], "defense": list("abc")}, versions={})]
    return Report("Report", merge([implanted, failed]))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium")
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    def open_page(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        browser.open(tmp_path / "page.html")
        return browser

    return open_page


def test_columns_sort_both_ways_with_blanks_last(show):
    page = show(_PAGES.from_string(BARS).render())
    orders = []
    for _ in range(3):
        page.press("Tab")
        for key in ("Enter", " "):
            page.press(key)
            orders.append(page.evaluate("[...document.querySelector('tbody').rows].map(r => r.cells[0].textContent)"))
    numbers = [[int(name.removeprefix("net-")) for name in order] for order in orders]
    assert numbers == [[10, 9, 2, 1], [1, 2, 9, 10], [2, 10, 1, 9], [1, 10, 2, 9], [9, 10, 1, 2], [1, 10, 9, 2]]


def test_the_keyboard_reaches_and_copies_a_cells_command_and_is_never_trapped(show, report):
    page = show(report.page())
    page.evaluate("var cancelled = []; addEventListener('keydown', e => e.defaultPrevented && cancelled.push(e.key))")
    page.evaluate("var copied; addEventListener('copy', () => copied = getSelection().toString().trim())")
    page.evaluate("document.querySelector('[aria-label=\"Detectors by attack\"] th button').focus()")
    page.press("PageDown")
    page.press("f", modifiers=CONTROL)
    assert page.evaluate(FOCUS) == "Defense" and page.evaluate("cancelled") == []

    # After the other three headers, the body of the table is one stop.
    page.press(*["Tab"] * 4, "ArrowDown", "ArrowRight", "Enter")
    assert page.evaluate("document.getElementById('command-cell').textContent").startswith(
        "Detectors by attack: b, badnet is 1.00"
    )
    assert page.evaluate(FOCUS) == "Copy"
    page.press("Enter")
    assert page.evaluate("copied") == "trojbench run --attack badnet --defense b" and page.evaluate(FOCUS) == "Copied"
    is_open = "document.getElementById('command').matches(':popover-open')"
    assert page.evaluate(is_open)
    page.press("Escape")
    assert not page.evaluate(is_open) and page.evaluate(FOCUS).startswith("1.00")
    page.press("Tab")
    assert page.evaluate(FOCUS) == "PDF"


@pytest.mark.parametrize("width", [360, 1280])
def test_names_stay_in_view_when_a_large_table_scrolls(show, width):
    page = show(Report("", [large_zoo(detectors=4, repairs=0, filters=0)]).page())
    page.call("Emulation.setDeviceMetricsOverride", width=width, height=640, deviceScaleFactor=1, mobile=width < 500)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for title in ("Detectors by attack", "Detection"):
        assert page.evaluate(NAMES_IN_VIEW % title)


def test_each_figure_stands_under_the_heading_of_its_table(report):
    parts = [part.partition("</h3>") for part in report.page().split("<h3>")[1:]]
    figures = {heading: re.findall(r"<figcaption>(\w+ \w+)", body) for heading, _, body in parts}
    assert figures["Leave one attack out"] == []
    assert {heading: captions for heading, captions in figures.items() if captions} == {
        "Detectors by attack": ["AUC of"],
        "Detection": ["ROC curves"],
        "Pruning": ["Mean ACC"],
    }


def test_the_heat_map_marks_missing_cells_and_says_why(report):
    ((caption, figure),) = heat_map(report.sections[0].tables, report.names)
    assert [text.get_text() for text in figure.axes[0].texts].count("n/a") == 4
    (table,) = (view for view in report.sections[0].views if view.name == "auc")
    for text in (caption, table.note):
        assert "No AUC for a, b on ref: no poisoned model was admitted." in text
        assert "No AUC for c on ref: not run." in text
