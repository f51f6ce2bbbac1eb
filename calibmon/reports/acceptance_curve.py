"""The figure of the error among accepted rows against their share."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calibmon.reports.style import BLUE, ORANGE
from calibmon.stats.acceptance import Acceptance


def error_against_share(found: Acceptance) -> Figure:
    figure, curve = Figure(figsize=(4.8, 3.1)), found.curve
    axes = figure.add_axes((0.14, 0.15, 0.82, 0.76))
    shares, error = curve["accepted_share"], curve["error"]
    axes.fill_between(shares, error, curve["error_high"], color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(shares, error, color=BLUE, label="Error, and its 95% upper bound")
    axes.axhline(found.max_error, color=ORANGE, linewidth=1, linestyle="--", label="max_error")
    title = "No rows can be accepted"
    if found.promise is not None:
        axes.plot(found.accepted_share, found.error, "o", color=ORANGE)
        title = (
            f"Accept {found.accepted_share:.0%} of rows: confidence {found.threshold:.4g} or more"
        )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(0, 1), ylim=(0, 1.4 * max(error.max(), found.max_error)), title=title)
    axes.set(xlabel="Share of rows accepted, surest first", ylabel="Error among them")
    axes.legend(loc="upper left")
    return figure
