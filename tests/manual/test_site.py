import pytest
from manual_pages import ROOT
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

from manual import commands, methods


def built(folder, page):
    sources = {
        "mkdocs.yml": f"site_name: x\nuse_directory_urls: false\nhooks: ['{ROOT}/manual/links.py']",
        "README.md": "[a page](docs/page.md)",
        "CHANGELOG.md": "",
        "CONTRIBUTING.md": "",
        "docs/page.md": page,
        "code/one.py": "answer = 42",
        "board/summary.md": "[its table](table.csv)",
        "board/table.csv": "auc\n1\n",
    }
    for name, text in sources.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    build(load_config(str(folder / "mkdocs.yml"), strict=True))
    return folder / "site"


def test_what_a_page_links_to_outside_docs_joins_the_site(tmp_path):
    site = built(tmp_path, "[home](../README.md) [code](../code) [board](../board/summary.md) `f[0](x)`")
    page = (site / "page.html").read_text()
    assert '<a href="index.html">home</a>' in page
    assert '<a href="repository/code.html">code</a>' in page
    assert "<code>f[0](x)</code>" in page
    assert '<a href="page.html">a page</a>' in (site / "index.html").read_text()
    assert "answer = 42" in (site / "repository/code/one.py.html").read_text()
    assert (site / "repository/board/table.csv").read_text() == "auc\n1\n"


def test_a_broken_link_stops_the_build(tmp_path, caplog):
    with pytest.raises(Abort):
        built(tmp_path, "[gone](../code/two.py)")
    assert "docs/page.md links to ../code/two.py" in caplog.text


def test_the_catalogue_files_a_method_under_its_kind_with_its_defaults():
    detectors = methods.page().partition("\n## Detectors\n")[2].partition("\n## ")[0]
    entry = detectors.partition("### `nc`")[2].partition("###")[0]
    assert entry.startswith(": Neural Cleanse")
    assert "| `steps` | `160` |" in entry
    assert "### `strip`" not in detectors


def test_a_bar_in_an_option_does_not_split_its_row():
    row = next(line for line in commands.page().splitlines() if "<code>--executor" in line)
    assert "local&#124;ray" in row
    assert row.count("|") == 3
