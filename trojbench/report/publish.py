"""From records to the files of a report."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from trojbench.api.errors import InputError
from trojbench.report import reading
from trojbench.report.answer import answer
from trojbench.report.formats import Plot, View, to_csv, to_markdown, view_to_csv
from trojbench.report.latex import to_latex
from trojbench.report.names import Names, setting
from trojbench.report.page import render
from trojbench.report.views import paper_views, zoo_views
from trojbench.results.records import Records
from trojbench.results.reproduce import reproduce
from trojbench.results.tables import TABLES, combine, zoo_tables
from trojbench.toolkit.digits import counted

CONTRACT = ("models", "attacks", "scores", "detection", "aiv")
"""Written even when empty."""


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:150]


def distinct(names: Iterable[str]) -> list[str]:
    """Numbers the names that would share a file."""
    taken: dict[str, str] = {}
    for name in names:
        candidate, number = name, 1
        while slug(candidate) in taken:
            number += 1
            candidate = f"{name} ({number})"
        taken[slug(candidate)] = candidate
    return list(taken.values())


@dataclass
class Extras:
    """What a zoo's section shows beyond its records."""

    galleries: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """PNG files by heading and caption."""
    plots: list[Plot] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """The numbers of `views` in full, by their names."""
    views: list[View] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Section:
    """One zoo of a report."""

    def __init__(self, zoo: Records, extras: Extras, alone: bool) -> None:
        self.zoo, self.extras, self.names = zoo, extras, Names([zoo])
        self.slug = slug(zoo.name)
        self.folder = "" if alone else f"{self.slug}/"
        """Under tables/ and figures/."""
        self.tables = zoo_tables(zoo)
        self._parents = counted(len({model.group for model in zoo.models}), "parent")
        parents = f" All models were fine-tuned from {self._parents}." if zoo.protocol.init else ""
        self.views = [replace(view, note=view.note + parents) for view in zoo_views(self.tables)]
        self.reading = reading.read(zoo, self.tables)
        self.command = reproduce(zoo)
        self.hardware = sorted({model.hardware for model in zoo.models if model.hardware})

    @property
    def scale(self) -> str:
        poisoned, epochs = sum(model.poisoned for model in self.zoo.models), self.zoo.protocol.recipe.get("epochs")
        steps = self.zoo.protocol.recipe.get("epoch_steps")
        length = f"{epochs} epochs" + (f" of at most {steps} steps" if steps else "")
        length = f"fine-tuned from {self._parents} for {length}" if self.zoo.protocol.init else length
        trained = f", {length} on {' and '.join(self.hardware) or 'no machine'}" if epochs else ""
        return f"{poisoned} poisoned and {len(self.zoo.models) - poisoned} clean models{trained}"

    @cached_property
    def plots(self) -> dict[str, Plot]:
        from trojbench.report.plots import zoo_plots

        return zoo_plots(self.zoo, self.tables, self.names)


class Report:
    def __init__(self, title: str, zoos: Sequence[Records], extras: Sequence[Extras] | None = None) -> None:
        self.title = title
        self.zoos = [
            zoo.model_copy(update={"name": name})
            for zoo, name in zip(zoos, distinct(z.name for z in zoos), strict=True)
        ]
        pairs = zip(self.zoos, extras or [Extras() for _ in zoos], strict=True)
        self.sections = [Section(*pair, alone=len(zoos) == 1) for pair in pairs]
        self.tables = combine(self.zoos, [section.tables for section in self.sections])
        self.file_names = [f"{name}.csv" for name, table in self.tables.items() if len(table) or name in CONTRACT]
        self.views = paper_views(self.zoos)
        self.names = Names(self.zoos)
        self.answer = answer(self.zoos, self.tables, self.names)

    @cached_property
    def plots(self) -> list[Plot]:
        """The curves across its experiments."""
        from trojbench.report.plots import sweep_plots

        plots = sweep_plots(self.zoos, self.tables, self.names)
        return [replace(p, name=slug(name)) for p, name in zip(plots, distinct(p.name for p in plots), strict=True)]

    def table_files(self) -> dict[str, str]:
        """The tables of numbers, by file name."""
        return {name: to_csv(self.tables[name.removesuffix(".csv")]) for name in self.file_names}

    def files(self, page: str = "report.html", home: str = "") -> dict[str, str | bytes]:
        """All but the records, by relative path. The page links to `home`."""
        settings = {zoo.name: setting(zoo) for zoo in self.zoos}
        shared = [part for part in settings[self.zoos[0].name] if all(part in parts for parts in settings.values())]
        rows = {name: ", ".join([p for p in parts if p not in shared] or parts[:2]) for name, parts in settings.items()}
        files: dict[str, str | bytes] = {page: self.page(home), **self.table_files(), **_plot_files("", self.plots)}
        for view in self.views:
            files |= view_files("", view, self.names.for_print(view, shared, rows))
        for section in self.sections:
            folder, extras = section.folder, section.extras
            for view in (*section.views, *extras.views):
                files |= view_files(folder, view, self.names.for_print(view, settings[section.zoo.name]))
            files |= {f"tables/{folder}{name}.csv": to_csv(table) for name, table in extras.tables.items()}
            files |= _plot_files(folder, [*section.plots.values(), *extras.plots])
        return files

    def page(self, home: str = "") -> str:
        return render("report.html", report=self, home=home)


def view_files(folder: str, view: View, printed: View) -> dict[str, str]:
    path = f"{folder}{view.name}"
    texts = {"csv": view_to_csv(view), "md": to_markdown(view), "tex": to_latex(printed, path.replace("/", ":"))}
    return {f"tables/{path}.{suffix}": text for suffix, text in texts.items()}


def _plot_files(folder: str, plots: Iterable[Plot]) -> dict[str, bytes]:
    return {f"figures/{folder}{plot.name}.{suffix}": file for plot in plots for suffix, file in plot.files.items()}


def check_no_foreign_tables(folder: Path) -> None:
    """Refuse to write over a user's own file that has the name of a table, such as a zoo's `models.csv`."""
    for file in (folder / f"{name}.csv" for name in TABLES):
        if file.is_file():
            with file.open("rb") as content:
                if not content.readline(10_000).rstrip().endswith(b",experiment"):
                    raise InputError(
                        f"{file} is not a table of trojbench's and would be overwritten. Use another folder."
                    )
