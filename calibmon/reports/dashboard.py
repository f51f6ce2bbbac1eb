"""How a model has fared over time, on one page."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from calibmon.clock import as_text
from calibmon.reports.charts import WIDTH, Chart, TimeAxis
from calibmon.reports.document import Document
from calibmon.reports.pages import page_of
from calibmon.reports.trend import Point
from calibmon.state.events import Action

DASHBOARD = "dashboard.html"
_CALIBRATION, _PERFORMANCE = ("calibration",), ("performance",)
# Each metric's title, what it means, the alarms that concern it, and how it is written.
_TRENDS = {
    "intercept_in_the_large": (
        "Shift",
        "in log-odds; above 0 the model under-predicts",
        _CALIBRATION,
        "+.2f",
    ),
    "slope": ("Slope", "1 is right; below it the model is overconfident", _CALIBRATION, ".2f"),
    "ece": ("ECE", "the mean gap between predicted and observed", _CALIBRATION, ".3f"),
    "auroc": ("AUROC", "how well the scores rank the rows", _PERFORMANCE, ".3f"),
    "accuracy": ("Accuracy", "the share of labels that are right", _PERFORMANCE, ".1%"),
    "precision": ("Precision", "the share of alerts that are true", _PERFORMANCE, ".1%"),
    "recall": ("Recall", "the share of positives that raise an alert", _PERFORMANCE, ".1%"),
    "accepted_error": (
        "Errors accepted",
        "among unreviewed rows; the line is the promise",
        _PERFORMANCE,
        ".1%",
    ),
    "mean_score": ("Mean score", "needs no labels", ("confidence", "input"), ".3f"),
    "mean_confidence": ("Mean confidence", "needs no labels", ("confidence", "input"), ".3f"),
    "ood_share": ("Strange rows", "unlike the reference; 1% is usual", ("ood",), ".1%"),
    "label_coverage": ("Label coverage", "the share of rows with a label", (), ".0%"),
}
_MOST_INPUTS, _MOST_SLICES = 10, 12


def dashboard_of(
    document: Document,
    points: Sequence[Point],
    actions: Sequence[Action],
    is_whole: bool = True,
    pictures: Mapping[str, bytes] | None = None,
    method: Sequence[str] = (),
    most_rows: int = 50,
) -> str:
    """Return a page that opens with `document`, and charts the points, which are in time order."""
    batches, charts = pd.DataFrame(list(points)), {}
    if points:
        axis = TimeAxis(batches)
        unwanted = ("accuracy", "mean_confidence") if "mean_score" in batches else ("auroc",)
        trends = (axis.trend(name, *own) for name, own in _TRENDS.items() if name not in unwanted)
        charts = {
            "trends": list(filter(None, trends)),
            "interval": "range of the batches that a point pools"
            if axis.is_pooled
            else "95% interval",
            "maps": list(filter(None, _heat_maps(axis))),
            **_correction(axis, batches),
        }
    log = _log(points, actions)
    tables = ({"Incidents and actions, newest first": log} if len(log) else {}) | document.tables
    document = replace(document, tables=tables)
    return page_of(
        document, pictures, is_whole, DASHBOARD, most_rows, width=WIDTH, method=method, **charts
    )


def _heat_maps(axis: TimeAxis) -> tuple[Chart | None, Chart | None]:
    of_inputs = "how far each one's change moves the scores; the darkest is {:.1%}".format
    of_slices = (
        "each one's shift; orange under-predicts, blue over-predicts, by up to {:.1f}".format
    )
    return (
        axis.heat_map("inputs", "Inputs", of_inputs, _MOST_INPUTS, least_scale=0.02),
        axis.heat_map("slices", "Slices", of_slices, _MOST_SLICES, least_scale=1.0),
    )


def _correction(axis: TimeAxis, batches: pd.DataFrame) -> dict[str, object]:
    """Set the latest correction's loss beside the uncorrected model's, on the same rows."""
    if "uncorrected_log_loss" not in batches:
        return {}
    scored = batches[batches["uncorrected_log_loss"].notna()]
    live = scored[scored["baseline"] == scored["baseline"].iloc[-1]]
    corrected, plain = np.average(
        live[["log_loss", "uncorrected_log_loss"]], axis=0, weights=live["labelled_rows"]
    )
    gain = (
        f"On the {live['labelled_rows'].sum():,} labelled rows that {live['model'].iloc[0]} has "
        f"scored, its log loss is {corrected:.4f}, and the uncorrected model's {plain:.4f}."
    )
    meaning = "as served in blue, uncorrected in orange; lower is better"
    chart = axis.trend("log_loss", "Log loss", meaning, (), ".4f", other="uncorrected_log_loss")
    return {"gain": gain, "correction": chart}


def _log(points: Sequence[Point], actions: Sequence[Action]) -> pd.DataFrame:
    """List what alarms and people did, in the order in which the monitor learned of it."""
    entries = [(own.time, "", own.text, own.by) for own in actions]
    was_open: Mapping[str, object] = {}
    for point in points:
        if (alarms := point["alarms"]).keys() != was_open.keys():
            told = [f"{kind} alarm cleared" for kind in was_open if kind not in alarms]
            for kind, (since, finding) in alarms.items():
                if kind not in was_open:
                    told.append(f"{kind} alarm opened. {finding or f'It began with {since}.'}")
            entries += [(point["watched"], point["name"], own, "") for own in told]
        was_open = alarms
    entries.sort(key=lambda entry: entry[0])
    rows = [(as_text(time), *rest) for time, *rest in reversed(entries)]
    return pd.DataFrame(rows, columns=["recorded", "batch", "what", "by"])
