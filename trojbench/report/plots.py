"""The plots that follow from a zoo's records."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from trojbench.report.views import Tables, attack_order, missing_aucs, ranked_detection
from trojbench.results.detection import ALL, trials
from trojbench.results.records import Records
from trojbench.toolkit import roc
from trojbench.toolkit.pictures import figure_png

LINES = ("-", "--", ":")


def zoo_plots(zoo: Records, tables: Tables) -> dict[str, dict[str, bytes]]:
    """PNG files by the name of the view that they stand with, and by caption."""
    # Names are text, whatever dollar signs they hold.
    with rc_context({"text.parse_math": False, "font.size": 9}):
        plots = {"auc": heat_map(tables), "detection": _roc_curves(zoo), "pruning": _pruning_curves(tables["pruning"])}
        return {view: {caption: figure_png(figure) for caption, figure in figures} for view, figures in plots.items()}


def heat_map(tables: Tables) -> Iterator[tuple[str, Figure]]:
    table = ranked_detection(tables)
    if table.auc.count() < 4:
        return
    areas = table.pivot(index="defense", columns="attack", values="auc").astype(float)
    areas = areas.loc[table.defense.unique(), attack_order(table)]
    figure = Figure((1.5 + 0.55 * areas.shape[1], 0.8 + 0.3 * areas.shape[0]))
    axes = figure.subplots()
    axes.imshow(areas, cmap="RdBu", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(areas.shape[1]), areas.columns, rotation=30, ha="right")
    axes.set_yticks(range(areas.shape[0]), areas.index)
    for (row, column), area in np.ndenumerate(areas.to_numpy()):
        if math.isfinite(area):
            axes.text(column, row, f"{area:.2f}", ha="center", va="center", color="w" if abs(area - 0.5) > 0.3 else "k")
        else:
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fc="0.75", ec="0.62", hatch="///", linewidth=0))
            axes.text(column, row, "n/a", ha="center", va="center")
    yield " ".join(["AUC of each detector on each attack. White is chance.", *missing_aucs(table)]), figure


def _roc_curves(zoo: Records) -> Iterator[tuple[str, Figure]]:
    overall = [trial for trial in trials(zoo) if not trial.obstacle and (trial.attack == ALL or len(zoo.attacks) == 1)]
    if not overall:
        return
    figure = Figure((3.4, 3.4))
    axes = figure.subplots()
    lines = [
        axes.plot(*roc.curve(trial.scores(), trial.poisoned), LINES[number // 10 % len(LINES)])[0]
        for number, trial in enumerate(overall)
    ]
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=0.8, zorder=0)
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    axes.legend(lines, [trial.defense for trial in overall], loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    yield "ROC curves over all admitted models.", figure


def _pruning_curves(table: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    if not len(table):
        return
    titles = {"layer": "L1, layer by layer", "global": "L1, over all layers", "fine": "Fine-Pruning"}
    figure = Figure((3.2 * table.method.nunique(), 2.8))
    panels = figure.subplots(1, table.method.nunique(), sharey=True, squeeze=False)[0]
    for axes, (method, rows) in zip(panels, table.groupby("method", sort=False), strict=True):
        for number, (attack, curve) in enumerate(rows.groupby("attack", sort=False)):
            axes.plot(curve.ratio, curve.acc, "--", color=f"C{number}", label=f"ACC {attack}")
            axes.plot(curve.ratio, curve.asr, "-o", color=f"C{number}", label=f"ASR {attack}", markersize=3)
        axes.set(title=titles.get(method, method), xlabel="Share of filters pruned", ylim=(-0.03, 1.03))
    panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    yield "Mean ACC and ASR as filters are pruned.", figure
