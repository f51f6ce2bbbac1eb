"""A figure for each table."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import calibmon
from calibmon.reports.reliability import side_by_side
from calibmon.reports.style import BLUE, GREEN, GREY, ORANGE, styled
from examples.shapes.drawing import Pixels


@styled()
def growth(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(5.2, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, colour in {
        "training accuracy": GREY,
        "confidence": ORANGE,
        "test accuracy": BLUE,
    }.items():
        axes.plot(table[name], "o-", color=colour, markersize=4, label=name)
    axes.fill_between(
        table.index,
        table["test accuracy"],
        table["confidence"],
        color=ORANGE,
        alpha=0.15,
        linewidth=0,
    )
    axes.set(
        xscale="log",
        xlabel="Training steps",
        title="Confidence keeps rising after accuracy has stopped",
    )
    axes.set_xticks(table.index, [f"{steps:,}" for steps in table.index])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="lower right")
    return figure


@styled()
def scaling(reports: dict[str, calibmon.Report]) -> Figure:
    return side_by_side(reports)


@styled()
def strangeness(table: pd.DataFrame, sets: dict[str, Pixels]) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    grid = figure.subplots(2, len(sets), height_ratios=(1, 1.6))
    for (name, pictures), (above, below) in zip(sets.items(), grid.T, strict=True):
        above.imshow(pictures[0], cmap="gray", vmin=0, vmax=1)
        above.set(title=name, xticks=[], yticks=[])
        bars = below.bar(range(3), table.loc[name], color=(ORANGE, GREY, GREEN))
        below.bar_label(bars, fmt="{:.0%}", fontsize=8)
        below.set(ylim=(0, 1.15), xticks=[], yticks=[])
        below.spines["left"].set_visible(False)
    figure.legend(bars, table.columns, loc="outside lower center", ncols=3)
    return figure
