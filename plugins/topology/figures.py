"""The figures of the topological study."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trojbench_plugins.components.correlations.persistence import Diagram
from trojbench_plugins.topology.gaussians import Outcome
from trojbench_plugins.topology.measure import Shape
from trojbench_plugins.topology.tables import GROUPS, kinds_of_input, select

COLOURS = {"clean": "#0072b2", "poisoned": "#d55e00"}
LABELS = {"mean_h0_death": "mean H0 death", "max_h1_persistence": "maximum H1 persistence"}


def diagrams(shapes: Sequence[Shape]) -> Figure:
    figure, grid = _panels(len(kinds_of_input(shapes)), len(GROUPS), share=True)
    for axes, shape in _first_of_each_group(shapes, grid):
        _draw_diagram(axes, shape.diagram, COLOURS[shape.group])
    return figure


def cycles(shapes: Sequence[Shape]) -> Figure:
    figure, grid = _panels(len(kinds_of_input(shapes)), len(GROUPS), share=True)
    for axes, shape in _first_of_each_group(shapes, grid):
        # Neurons are ordered by layer, so this is each one's place within its own.
        place = np.arange(len(shape.layers)) - np.searchsorted(shape.layers, shape.layers)
        # A sideways scatter keeps the edges within one layer from covering each other.
        sideways = np.random.default_rng(0).uniform(-0.18, 0.18, len(place))
        points = np.column_stack([shape.layers + sideways, (place + 0.5) / np.bincount(shape.layers)[shape.layers]])
        axes.scatter(points[:, 0], points[:, 1], s=5, color="0.6")
        for rank, cycle in enumerate(shape.cycles):
            width, alpha = (0.7, 0.25) if rank else (1.8, 1)
            lines = LineCollection(list(points[cycle.edges]), colors=COLOURS[shape.group], lw=width, alpha=alpha)
            axes.add_collection(lines)
        axes.set(xlabel="layer", ylabel="neurons", yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def distributions(per_model: pd.DataFrame) -> Figure:
    figure, grid = _panels(per_model["inputs"].nunique(), len(LABELS))
    for row, (inputs, table) in zip(grid, per_model.groupby("inputs", sort=False), strict=True):
        for axes, (feature, label) in zip(row, LABELS.items(), strict=True):
            bins = np.histogram_bin_edges(table[feature].dropna(), 15)
            for group, members in table.groupby("group"):
                axes.hist(members[feature].dropna(), bins, color=COLOURS[group], alpha=0.55, label=group)
            axes.set(title=inputs, xlabel=label, ylabel="models")
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    grid[0, 0].legend(frameon=False)
    return figure


def edge_lengths(shapes: Sequence[Shape]) -> Figure:
    kinds = kinds_of_input(shapes)
    figure, grid = _panels(1, len(kinds), share=True)
    for axes, inputs in zip(grid[0], kinds, strict=True):
        for offset, group in zip((-0.2, 0.2), GROUPS, strict=True):
            lengths = [length for shape in select(shapes, inputs, group) for length in shape.edge_lengths()]
            spans, counts = np.unique(lengths, return_counts=True)
            axes.bar(spans + offset, counts / max(1, len(lengths)), 0.4, color=COLOURS[group], label=group)
        axes.set(title=inputs, xlabel="edge length in layers", ylabel="share of edges")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    grid[0, 0].legend(frameon=False)
    return figure


def convergence(table: pd.DataFrame) -> Figure:
    figure, grid = _panels(1, 2, share=True)
    for axes, (homology, rows) in zip(grid[0], table.groupby("homology"), strict=True):
        for group, line in rows.groupby("group"):
            axes.plot(line["samples"], line["bottleneck"], "o-", color=COLOURS[group], label=group)
        axes.set(title=homology, xscale="log", xlabel="samples", ylabel="bottleneck distance")
    grid[0, 0].set_ylim(bottom=0)
    grid[0, 0].legend(frameon=False)
    return figure


def gaussian_example(outcomes: Mapping[str, Outcome]) -> Figure:
    figure, grid = _panels(2, len(outcomes))
    for (above, below), (name, outcome) in zip(grid.T, outcomes.items(), strict=True):
        for label, colour in enumerate(("0.7", COLOURS[name])):
            points = outcome.points[outcome.predictions == label].numpy()
            above.scatter(*points.T, s=3, color=colour)
        above.set_title(f"{name} network: class 1 in colour")
        _draw_diagram(below, outcome.diagram, COLOURS[name])
    return figure


def _panels(rows: int, columns: int, share: bool = False) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(4.4 * columns, 3.2 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, sharex=share, sharey=share)


def _first_of_each_group(shapes: Sequence[Shape], grid: np.ndarray) -> Iterator[tuple[Axes, Shape]]:
    for row, inputs in zip(grid, kinds_of_input(shapes), strict=True):
        for axes, group in zip(row, GROUPS, strict=True):
            members = select(shapes, inputs, group)
            axes.set_visible(bool(members))
            axes.set_title(f"{group}: {inputs}", fontsize="medium")
            if members:
                yield axes, members[0]


def _draw_diagram(axes: Axes, diagram: Diagram, colour: str) -> None:
    axes.axline((0, 0), slope=1, color="0.8", linewidth=1)
    axes.scatter(diagram.h0[:, 0], diagram.h0[:, 1], s=14, marker="_", color="0.3", label="H0")
    axes.scatter(diagram.h1[:, 0], diagram.h1[:, 1], s=14, color=colour, label="H1")
    axes.update_datalim([(0, 0), *((death, death) for death in np.concatenate(diagram)[:, 1])])
    axes.set(xlabel="birth", ylabel="death")
    axes.legend(frameon=False, loc="lower right")
