"""The lowest confidence at which rows can be accepted unreviewed, with few enough errors.

Thresholds are tested from the highest down, each by the exact binomial law, and a run of such tests
costs no more error rate than one does. A few confident errors would end a single run early, so
several runs start at growing depths, and each hands its share on to the next if it reaches it
(Wiens's fallback procedure).
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import betainc, betaincinv

from calibmon.errors import Undefined
from calibmon.serving.promise import DIGITS, Promise
from calibmon.stats.arrays import Array, to_array
from calibmon.stats.classes import UNLABELLED
from calibmon.stats.predictions import Predictions, RowSource
from calibmon.stats.rows import describe_rows
from calibmon.stats.totals import Totals

# The rows to come have their own luck. With this chance of overrating the given ones, as many new
# rows keep the promise 96% of the time, as its normal quantile over root 2 shows.
_LEVEL = 0.005
_DEEPENING = 4  # from one run's start to the next
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Acceptance:
    """Accept a row if its confidence is `threshold` or more. That is infinite if none can be."""

    threshold: float
    accepted_share: float
    error: float  # among the accepted rows of those given; NaN if there are none
    max_error: float
    # A row for each of some thresholds, with `accepted_share`, `error` and its 95% `error_high`.
    curve: pd.DataFrame = field(repr=False, compare=False)

    @property
    def promise(self) -> Promise | None:
        return Promise(self.threshold, self.max_error) if self.accepted_share else None


def find_acceptance(source: RowSource, max_error: float) -> Acceptance:
    if (found := source.total(_by_confidence)) is None:
        raise Undefined("no row has a label")
    parts, totals = found["parts"], found["totals"]
    table = pd.concat(parts).groupby(level=0).sum()[::-1].cumsum()
    weight, squares, wrong = table.to_numpy().T
    error, shares = wrong / weight, weight / weight[-1]
    rows = weight**2 / squares * totals.effective_rows("wrong") / totals.kish_rows
    last = _last_accepted(rows, error, max_error)
    shown = np.unique(np.searchsorted(shares, np.linspace(0, 1, _CURVE_POINTS + 1)[1:] - 1e-9))
    shown = shown if last is None else np.union1d(shown, [last])
    right = np.maximum(rows * (1 - error), 1e-9)[shown]
    curve = pd.DataFrame(
        {
            "threshold": table.index[shown],
            "accepted_share": shares[shown],
            "error": error[shown],
            "error_high": betaincinv((rows * error)[shown] + 1, right, 0.95),
        }
    )
    if last is None:
        return Acceptance(math.inf, 0.0, math.nan, max_error, curve)
    threshold, share = float(table.index[last]), float(shares[last])
    return Acceptance(threshold, share, float(error[last]), max_error, curve)


def _by_confidence(chunk: Predictions) -> dict[str, Any] | None:
    labelled = chunk.where((chunk.labels != UNLABELLED) & (chunk.weight_array() > 0))
    if not len(labelled):
        return None
    rows, spec, weights = describe_rows(labelled), chunk.score_spec, labelled.device_weights()
    wrong = labelled.on_device(labelled.labels) != rows.decided(spec)
    sums = to_array(torch.stack([weights, weights**2, weights * wrong], dim=1))
    confidence = np.floor(to_array(rows.decided_confidence(spec)) * 10**DIGITS) / 10**DIGITS
    return {
        "parts": [pd.DataFrame(sums).groupby(confidence, sort=False).sum()],
        "totals": Totals.of({"wrong": wrong}, weights, labelled.clusters),
    }


def _last_accepted(rows: Array, error: Array, max_error: float) -> int | None:
    """Return the place of the lowest threshold whose error is shown to be at most `max_error`."""
    p_values = betainc(np.maximum(rows * (1 - error), 1e-9), rows * error + 1, 1 - max_error)
    # So many rows would pass if none of them were wrong.
    fewest = math.log(_LEVEL / 2) / math.log1p(-max_error)
    depths = [min(fewest, rows.max())]
    while (depth := rows.max() / 2 / _DEEPENING ** (len(depths) - 1)) > 2 * fewest:
        depths.append(depth)
    starts = np.unique(np.searchsorted(np.maximum.accumulate(rows), depths))
    last, level = None, 0.0
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        level += _LEVEL / len(starts)
        failing = np.flatnonzero(p_values[start:stop] > level)
        reached = start + failing[0] if len(failing) else stop
        last = int(reached) - 1 if reached > start else last
        level *= not len(failing)
    return last
