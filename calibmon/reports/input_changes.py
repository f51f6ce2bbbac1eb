"""This figure shows the inputs that changed most, before and after."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from calibmon.causes.changes import BeforeAfter
from calibmon.reports.document import short
from calibmon.reports.style import BLUE, GREY

_MOST_BARS = 12
_BAR, _HEADING, _FOOT = 0.17, 0.42, 0.3  # inches


def before_and_after(pictures: Sequence[BeforeAfter]) -> Figure:
    bars = list(map(_bars, pictures))
    height = sum(_HEADING + _BAR * len(names) + _FOOT for names, _ in bars) + 0.25
    figure, top = Figure(figsize=(4.8, height)), height
    for picture, (names, shares) in zip(pictures, bars, strict=True):
        title = textwrap.fill(short(picture.title.replace("`", ""), 150), 78)
        figure.text(0.02, (top - _HEADING + 0.05) / height, title, fontsize=8, va="bottom")
        top -= _HEADING + _BAR * len(names)
        axes = figure.add_axes((0.33, top / height, 0.62, _BAR * len(names) / height))
        places = np.arange(len(names))
        axes.barh(places, shares[0], 0.85, color=GREY, alpha=0.4, label="Reference")
        axes.barh(places, shares[1], 0.4, color=BLUE, label="These rows")
        axes.set_yticks(places, [short(name, 24) for name in names])
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.tick_params(labelsize=7.5)
        axes.tick_params(axis="y", length=0)
        top -= _FOOT
    figure.legend(*axes.get_legend_handles_labels(), loc="lower center", ncols=2, borderaxespad=0.2)
    return figure


def _bars(picture: BeforeAfter) -> tuple[list[str], np.ndarray]:
    """Keep the fullest bins in their order, and add up the others."""
    shares = np.array([picture.before, picture.after])
    if len(picture.bins) <= _MOST_BARS + 1:
        return list(picture.bins), shares
    kept = np.sort(np.argsort(-shares.max(0), kind="stable")[:_MOST_BARS])
    rest = np.delete(shares, kept, 1).sum(1)
    return [*(picture.bins[at] for at in kept), "(others)"], np.column_stack(
        [shares[:, kept], rest]
    )
