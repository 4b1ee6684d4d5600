"""The plots of the grid, for one dtype at a time."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from .tables import number

COLOURS = {
    "ours": "#d62728",
    "ours-cuda": "#ff9896",
    "ours-triton": "#ff7f0e",
    "ours-torch": "#8c564b",
    "three-product": "#1f77b4",
    "naive": "#7f7f7f",
    "keops": "#2ca02c",
    "geomloss": "#9467bd",
}


def against_rows(done: pd.DataFrame, column: str, label: str) -> Figure:
    """A panel for each count of features. A line ends where its contender ran out of memory or time."""
    panels = done.groupby("d")
    figure = Figure(figsize=(2.6 + 3.2 * len(panels), 3.8), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (d, panel) in zip(all_axes, panels, strict=True):
        for name, line in panel.sort_values("n").groupby("contender"):
            axes.plot(line.n, line[column], **_style(name))
        floor = panel.dropna(subset="floor_ms").sort_values("n")
        if column == "step_ms" and len(floor):
            axes.plot(floor.n, floor.floor_ms, "k:_", label="floor")
        _logarithmic(axes)
        axes.set(title=f"d = {d}", xlabel="rows a side")
        axes.set_xticks(ticks := sorted(done.n.unique()), [str(n) for n in ticks], fontsize=8)
        axes.set_xticks([], minor=True)
    all_axes[0].set_ylabel(label)
    return _with_legend(figure)


def speedup_map(cells: pd.DataFrame) -> Figure:
    speedups = cells.pivot_table("step_speedup", "d", "n", dropna=False)
    measured = set(zip(cells.d, cells.n, strict=True))
    figure = Figure(figsize=(max(6.0, 1.5 + 1.1 * speedups.shape[1]), 1.6 + 0.7 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(np.log2(speedups.to_numpy(float)), cmap="RdBu", norm=TwoSlopeNorm(0, -3, 7), aspect="auto")
    for (row, column), value in np.ndenumerate(speedups.to_numpy(float)):
        if (speedups.index[row], speedups.columns[column]) in measured:
            text, dark = "no rival" if np.isnan(value) else number(value, "x"), value > 24 or value < 0.25
            axes.text(column, row, text, ha="center", va="center", color="white" if dark else "black")
    axes.set_xticks(range(speedups.shape[1]), speedups.columns)
    axes.set_yticks(range(len(speedups)), speedups.index)
    axes.set(xlabel="rows a side", ylabel="features", title="Speed-up over the fastest rival, forward plus backward")
    return figure


def error_against_time(done: pd.DataFrame) -> Figure:
    """A point for each contender and cell. Times are relative to ours in that cell, so that the cells compare."""
    ours = done[done.contender == "ours"].set_index(["n", "d"]).step_ms.rename("ours_ms")
    points = done.join(ours, on=["n", "d"], how="inner")
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, result in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("loss", "gradient"), strict=True):
        for name, part in points.groupby("contender"):
            errors = part[f"{result}_error"].clip(lower=1e-10)
            axes.plot(part.step_ms / part.ours_ms, errors, **_style(name) | {"linestyle": "none"})
        _logarithmic(axes)
        axes.set(xlabel="time over ours in the same cell", ylabel=f"{result} error against float64")
    return _with_legend(figure)


def _style(name: str) -> dict[str, object]:
    compiled, ours = name.endswith("-compiled"), name == "ours"
    return {
        "label": name,
        "color": COLOURS.get(name.removesuffix("-compiled"), "black"),
        "linestyle": "--" if compiled else "-",
        "marker": "s" if compiled else "o",
        "markerfacecolor": "white" if compiled else None,
        "markersize": 5 if ours else 4,
        "linewidth": 2.5 if ours else 1.2,
        "zorder": 3 if ours else 2,
    }


def _logarithmic(axes: Axes) -> None:
    axes.set(xscale="log", yscale="log")
    axes.grid(alpha=0.25)


def _with_legend(figure: Figure) -> Figure:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    names = sorted(lines, key=lambda name: (not name.startswith("ours"), name == "floor", name))
    figure.legend([lines[name] for name in names], names, loc="outside right center", frameon=False)
    return figure
