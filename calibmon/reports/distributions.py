"""Figures that need no labels."""

import math

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from calibmon.reports.style import BLUE, GREY, ORANGE
from calibmon.serving.novelty import FLAG_LEVEL
from calibmon.stats.report import ReferenceStats, Report
from calibmon.stats.summary import HIGH_CONFIDENCE


def confidence(report: Report, reference: ReferenceStats | None) -> Figure:
    figure = Figure(figsize=(4.8, 3.1))
    axes = figure.add_axes((0.14, 0.15, 0.82, 0.76))
    shown = {"These rows": report.confidence} | (
        {"Reference": reference.confidence} if reference else {}
    )
    lowest = min(math.floor(10 * min(each.values()[0] for each in shown.values()) + 1e-6) / 10, 0.9)
    edges = np.linspace(lowest, 1, 26)
    for name, each in reversed(shown.items()):
        shares, _ = np.histogram(each.values().clip(lowest, 1), edges, weights=each.shares)
        is_reference = name == "Reference"
        axes.stairs(
            shares, edges, fill=is_reference, color=GREY if is_reference else BLUE,
            alpha=0.4 if is_reference else 1, linewidth=0 if is_reference else 1.4,
            label=f"{name}, mean {each.mean.value:.3f}",
        )  # fmt: skip
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlim=(lowest, 1.003), xlabel="Confidence (top probability)", ylabel="Share of rows")
    axes.set(
        ylim=(0, 1.22 * axes.get_ylim()[1]),
        title="Confidence against the reference's" if reference else "Confidence",
    )
    axes.legend(loc="upper left")
    return figure


def novelty(report: Report) -> Figure:
    grid, metrics = report.novelty_grid, report.metrics
    assert grid is not None
    figure = Figure(figsize=(4.8, 3.5))
    axes = figure.add_axes((0.15, 0.13, 0.66, 0.73))
    shares = np.ma.masked_equal(grid / grid.sum(), 0)
    across, up = np.linspace(0, 1, grid.shape[1] + 1), np.arange(grid.shape[0] + 1) / 6
    mesh = axes.pcolormesh(
        across, up, shares, norm=LogNorm(shares.min() / 3, shares.max()), cmap="Blues"
    )
    bar = figure.colorbar(
        mesh,
        cax=figure.add_axes((0.83, 0.13, 0.025, 0.73)),
        format=lambda share, _: f"{100 * share:.3g}%",
    )
    bar.minorticks_off()
    bar.set_label("Share of rows")
    flag = -math.log10(FLAG_LEVEL)
    axes.axhline(flag, color=ORANGE, linewidth=1, linestyle="--")
    axes.fill_between(
        (HIGH_CONFIDENCE, 1),
        flag,
        up[-1],
        facecolor="none",
        edgecolor=ORANGE,
        linewidth=1.4,
        clip_on=False,
    )
    left = min(across[np.flatnonzero(grid.any(0))[0]], 0.8)
    axes.text(
        left + 0.005,
        flag + 0.1,
        "flagged above this line",
        color=ORANGE,
        fontsize=8,
        bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
    )
    axes.set_yticks(range(5), ["1", "0.1", "0.01", "0.001", "0.0001"])
    title = (
        f"{metrics['ood_share']:.1%} of rows are unlike the reference\n"
        f"{metrics['ood_confident_share']:.1%} are flagged and confident (framed)"
    )
    axes.set(xlim=(left, 1), xlabel="Confidence", ylabel="Novelty p-value", title=title)
    return figure
