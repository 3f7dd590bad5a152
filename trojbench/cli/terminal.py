"""The plan and the results on the terminal."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trojbench.cli.options import JOBS_FAILED
from trojbench.engine.job import with_ancestors
from trojbench.engine.scheduler import Scheduler
from trojbench.report.formats import View, fitting
from trojbench.report.names import measures_in, spelt_out
from trojbench.report.publish import Report
from trojbench.toolkit.digits import duration
from trojbench.workflows.benchmark import Benchmark, Results
from trojbench.workflows.estimate import estimate_seconds
from trojbench.workflows.zoo import Zoo

LONGEST_TABLE, MOST_CELLS, MOST_SENTENCES, MOST_ZOOS = 40, 400, 16, 4
STYLES = {"": "", "best": "bold", "tied": "italic"}
ON_TERMINAL = ("attacks", "detection", "aiv", "comparisons", "mitigation", "filters")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class Terminal(Benchmark):
    """Shows the plan, and stops there in a dry run; then shows the results."""

    def on_plan(self, zoos: Sequence[Zoo], scheduler: Scheduler) -> None:
        for zoo in zoos if self.dry_run or len(zoos) <= MOST_ZOOS else ():
            counts = Counter(member.record.attack for member in zoo.members)
            models = ", ".join(f"{count} {attack}" for attack, count in counts.items())
            defenses = ", ".join(defense.label for defense in zoo.defenses) or "none"
            console.print(f"{zoo.name}: {models}; defenses: {defenses}")
        jobs = with_ancestors((job for zoo in zoos for job in zoo.jobs()), self.store).values()
        todo, pool = scheduler.missing(jobs), scheduler.pool
        stages = ", ".join(f"{count} {stage}" for stage, count in Counter(job.stage for job in jobs).items())
        machine = f"{pool.gpus} GPU(s)" if pool.gpus else f"{pool.cores} core(s)"
        console.print(
            f"Plan: {len(jobs)} jobs ({stages}); {len(jobs) - len(todo)} stored, {len(todo)} to run on {machine}."
        )
        if self.dry_run:
            console.print(f"Estimated time: about {duration(estimate_seconds(todo, pool, self.store))}.")
            raise typer.Exit

    def on_results(self, results: Results) -> None:
        assert self.out
        _show_report(results.report)
        console.print(
            f"\nThe tables are in {self.out}; open {self.out / 'report.html'} for all of them, with pictures."
        )


def exit_on_failures(results: Results) -> None:
    if results.failures:
        typer.echo(f"{len(results.failures)} job(s) failed. Running again retries only those.", err=True)
        raise typer.Exit(JOBS_FAILED)


def _show_report(report: Report) -> None:
    """The answer, then as many details as do not push it far out of sight."""
    console.print("", *report.answer, sep="\n", style="bold", soft_wrap=not console.is_terminal)
    if report.names.legend and len(report.names.titles) <= MOST_SENTENCES:
        console.print(f"\nMethods: {report.names.legend}")
    explained: set[str] = set()
    for overview in filter(_is_short, report.views if report.sections[1:] else ()):
        _show_explained(overview, explained)
    if len(report.sections) <= MOST_ZOOS:
        for section in report.sections:
            console.print(f"\n{section.zoo.name}", style="bold")
            views = {view.name: view for view in section.views if _is_short(view)}
            for name in ON_TERMINAL:
                if view := views.get(name) or (name == "detection" and views.get("auc")):
                    _show_explained(view, explained)
            console.print()
            for sentence in _first([*section.reading, *section.extras.notes]):
                console.print(f"- {sentence}")


def _is_short(view: View) -> bool:
    return len(view.rows) <= LONGEST_TABLE and len(view.rows) * len(view.header) <= MOST_CELLS


def _first(lines: Sequence[str]) -> Sequence[str]:
    return (
        lines if len(lines) <= MOST_SENTENCES else [*lines[:MOST_SENTENCES], f"and {len(lines) - MOST_SENTENCES} more."]
    )


def _show_explained(view: View, explained: set[str]) -> None:
    console.print(f"\n{view.title}", style="bold")
    if new := [
        measure for measure in measures_in(*view.header, "AUC" * (view.name == "auc")) if measure not in explained
    ]:
        console.print(spelt_out(new), style="dim")
        explained.update(new)
    _show_table(view)


def _show_table(view: View) -> None:
    """A table wider than the terminal goes on below, with the columns that name a row repeated."""
    if view.name == "detection":
        view = _columns(view, [at for at, name in enumerate(view.header) if not name.startswith(("Index", "Note"))])
    widths = [
        2 + max(*map(len, name.split() or [""]), *(len(row[at].text) for row in view.rows))
        for at, name in enumerate(view.header)
    ]
    room, keys = console.width if console.is_terminal else 160, view.keys
    for group in fitting(widths[keys:], room - sum(widths[:keys])):
        page = [*range(keys), *(keys + at for at in group)]
        part = _columns(view, page)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for at, name in zip(page, part.header, strict=True):
            table.add_column(Text(name), width=widths[at] - 2)
        for row in part.rows:
            table.add_row(*(Text(cell.text, STYLES[cell.mark]) for cell in row))
        Console(width=max(room, sum(widths[at] for at in page)), highlight=False).print(table)


def _columns(view: View, kept: Sequence[int]) -> View:
    return replace(view, header=[view.header[at] for at in kept], rows=[[row[at] for at in kept] for row in view.rows])
