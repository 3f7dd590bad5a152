"""The figures that follow from records, at the size of a paper's column or page."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from trojbench.report.formats import Plot
from trojbench.report.layouts import attack_order
from trojbench.report.names import Names
from trojbench.report.sweeps import Sweep, sweeps
from trojbench.report.views import Tables, missing_aucs, ranked_detection
from trojbench.results import rankings
from trojbench.results.detection import ALL, trials
from trojbench.results.records import CLEAN, Records
from trojbench.toolkit import roc
from trojbench.toolkit.pictures import figure_files

COLOURS = 10
LINES = ("-", "--", ":", "-.")
MOST_SWEEPS = 24
MOST_TICKS = 8
LOGARITHMIC_FROM = 20
"""The ratio of a sweep's largest value to its smallest."""
PRUNINGS = {"layer": "L1, layer by layer", "global": "L1, over all layers", "fine": "Fine-Pruning"}
QUANTITIES = {
    "rate": "Poison rate",
    "norm": "L2 norm of the trigger",
    "height": "Trigger height, in pixels",
    "width": "Trigger width, in pixels",
    "pgd_radius": "PGD radius",
}
"""The axes of the usual sweeps, by the name of the parameter."""
Figures = Iterator[tuple[str, Figure]]
"""With their captions."""


def _style() -> AbstractContextManager[None]:
    # Names are text, whatever dollar signs they hold.
    return rc_context({"text.parse_math": False, "font.size": 8, "axes.titlesize": 9, "legend.frameon": False})


def zoo_plots(zoo: Records, tables: Tables, names: Names) -> dict[str, Plot]:
    """By the name of the view that each stands with."""
    with _style():
        figures = {
            ("auc", "auc"): heat_map(tables, names),
            ("detection", "roc"): _roc_curves(zoo, tables, names),
            ("pruning", "pruning"): _pruning_curves(tables["pruning"], names),
        }
        return {
            view: Plot(name, caption, figure_files(figure))
            for (view, name), made in figures.items()
            for caption, figure in made
        }


def sweep_plots(zoos: Sequence[Records], tables: Tables, names: Names) -> list[Plot]:
    with _style():
        return [
            Plot(f"curve-{sweep.settings[0]}", caption, figure_files(figure))
            for sweep in islice(sweeps(zoos), MOST_SWEEPS)
            for caption, figure in sweep_curves(sweep, tables, names)
        ]


def heat_map(tables: Tables, names: Names) -> Figures:
    table = ranked_detection(tables)
    if table.auc.count() < 4:
        return
    areas = table.pivot(index="defense", columns="attack", values="auc").astype(float)
    areas = areas.loc[table.defense.unique(), attack_order(table)]
    figure = Figure((0.36 * areas.shape[1], 0.22 * areas.shape[0]))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(areas, cmap="RdBu", vmin=0, vmax=1, aspect="auto", interpolation="none")
    axes.set_xticks(
        range(areas.shape[1]), areas.columns.map(names.proper), rotation=40, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(areas.shape[0]), areas.index.map(names.proper))
    for (row, column), area in np.ndenumerate(areas.to_numpy()):
        text, colour = ("n/a", "k") if math.isnan(area) else (f"{area:.2f}", "w" if abs(area - 0.5) > 0.3 else "k")
        if math.isnan(area):
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fc="0.75", ec="0.62", hatch="///", linewidth=0))
        axes.text(column, row, text, ha="center", va="center", color=colour, in_layout=False)
    yield " ".join(["AUC of each detector on each attack. White is chance.", *missing_aucs(table)]), figure


def _roc_curves(zoo: Records, tables: Tables, names: Names) -> Figures:
    ranking = list(rankings.detectors(tables["detection"]).defense)
    if not ranking:
        return
    overall = {trial.defense: trial for trial in trials(zoo) if trial.attack == ALL or len(zoo.attacks) == 1}
    figure = Figure((2.4, 2.4))
    axes = figure.subplots()
    best = ranking[:COLOURS]
    lines = [axes.plot(*roc.curve(overall[defense].scores(), overall[defense].poisoned))[0] for defense in best]
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=0.8, zorder=0)
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    axes.legend(lines, list(map(names.proper, best)), loc="center left", bbox_to_anchor=(1, 0.5))
    which = f" of the {COLOURS} best detectors" if ranking[COLOURS:] else ""
    yield f"ROC curves{which}, over all admitted models.", figure


def _pruning_curves(table: pd.DataFrame, names: Names) -> Figures:
    panels = [
        Panel(PRUNINGS.get(str(method), str(method)), pd.concat(_both_rates(rows.assign(x=rows.ratio), names)))
        for method, rows in table.groupby("method", sort=False)
    ]
    if panels:
        caption = "Mean ACC and ASR as filters are pruned. The bands are one standard deviation."
        yield caption, _draw(panels, "Share of filters pruned")


def _both_rates(rows: pd.DataFrame, names: Names) -> list[pd.DataFrame]:
    return [_banded(rows, rate, rows.attack.map(names.proper) + f", {rate.upper()}") for rate in ("acc", "asr")]


def sweep_curves(sweep: Sweep, tables: Tables, names: Names) -> Figures:
    def swept(name: str) -> pd.DataFrame:
        table = tables[name].assign(x=tables[name].experiment.map(sweep.values)).dropna(subset="x")
        return table[table.attack != CLEAN].sort_values("x", kind="stable")

    def pair(rows: pd.DataFrame) -> pd.Series:
        defenses = rows.defense.map(names.proper).astype(str)
        return defenses + ", " + rows.attack.map(names.proper) if rows.attack.nunique() > 1 else defenses

    attacks, mitigation, filters = map(swept, ("attacks", "mitigation", "filters"))
    detection = rankings.whole_detectors(swept("detection"))
    if detection.groupby(["attack", "defense"]).ngroups > COLOURS and (detection.attack == ALL).any():
        detection = detection[detection.attack == ALL]
    areas = {"line": pair(detection), "y": detection.auc, "low": detection.auc_low, "high": detection.auc_high}
    panels = [
        Panel("Attack success rate", _banded(attacks, "asr", attacks.attack.map(names.proper))),
        Panel("Clean accuracy", _banded(attacks, "acc", attacks.attack.map(names.proper)), whole_range=False),
        Panel("Detectors' AUC", detection.assign(**areas)),
        Panel("Attack success rate after a defense", _banded(mitigation, "asr", pair(mitigation))),
        Panel("Filters' AUC", _banded(filters, "auc", pair(filters))),
    ]
    if panels := [panel for panel in panels if panel.points.y.notna().any()]:
        axis = sweep.settings[0] + "".join(f", with {other}" for other in sweep.settings[1:])
        fixed = ", ".join(
            f"{name} = {f'{v:g}' if isinstance(v, float) else v}" for name, v in sweep.fixed.items() if v is not None
        )
        label = QUANTITIES.get(sweep.settings[0].rpartition(".")[2], sweep.settings[0])
        bands = "The bands are one standard deviation over models, or for detectors a 95% interval."
        yield f"Against {axis}{f', at {fixed}' if fixed else ''}. {bands}", _draw(panels, label)


@dataclass(frozen=True)
class Panel:
    title: str
    points: pd.DataFrame
    """With the columns `line`, `x`, `y`, and `low` and `high` for the band."""
    whole_range: bool = True


def _banded(rows: pd.DataFrame, measure: str, line: pd.Series) -> pd.DataFrame:
    mean, spread = rows[measure].astype(float), rows[f"{measure}_sd"].astype(float)
    return rows.assign(line=line, y=mean, low=(mean - spread).clip(0, 1), high=(mean + spread).clip(0, 1))


def _draw(panels: Sequence[Panel], axis: str) -> Figure:
    figure = Figure((2.4 * len(panels), 1.9))
    grid = figure.subplots(1, len(panels), squeeze=False, gridspec_kw={"left": 0, "right": 1, "wspace": 0.25})[0]
    for axes, panel in zip(grid, panels, strict=True):
        lines = {}
        for number, (name, points) in enumerate(panel.points.groupby("line", sort=False)):
            x, y, low, high = points[["x", "y", "low", "high"]].astype(float).to_numpy().T
            colour, style = f"C{number % COLOURS}", LINES[number // COLOURS % len(LINES)]
            (lines[name],) = axes.plot(x, y, style, color=colour, marker="o", markersize=2.5, linewidth=1.2)
            axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.set(title=panel.title, xlabel=axis, ylim=(-0.03, 1.03) if panel.whole_range else None)
        _scale(axes, np.unique(panel.points.x))
        axes.legend(lines.values(), lines.keys(), loc="upper left", bbox_to_anchor=(0, -0.25), borderpad=0)
    return figure


def _scale(axes: Axes, values: np.ndarray) -> None:
    if values[0] > 0 and values[-1] / values[0] >= LOGARITHMIC_FROM:
        axes.set_xscale("log")
        axes.minorticks_off()
        ticks = values[:: math.ceil(len(values) / MOST_TICKS)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
