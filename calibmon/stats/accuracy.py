"""Accuracy without labels, from scores that are calibrated on the reference."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import isotonic_regression

from calibmon.errors import Undefined
from calibmon.serving.novelty import FLAG_LEVEL
from calibmon.stats.arrays import to_array, to_tensor
from calibmon.stats.cells import Cells
from calibmon.stats.estimate import Estimate
from calibmon.stats.predictions import Predictions, RowSource, add_up
from calibmon.stats.rows import describe_rows
from calibmon.stats.summary import Summary
from calibmon.stats.totals import Totals

_LEAST_ROWS = 100
_MOST_FLAGGED = 0.5


@dataclass(frozen=True)
class AccuracyModel:
    log_odds: tuple[float, ...]
    rates: tuple[float, ...]  # how often the event happened at those log-odds; they never fall
    class_shares: tuple[float, ...]
    effective_rows: float

    @classmethod
    def of(cls, summary: Summary, positive: int | None) -> "AccuracyModel | None":
        outcomes = summary.outcomes
        if outcomes is None or outcomes.totals.rows < _LEAST_ROWS:
            return None
        cells = Cells(outcomes.histogram)
        fit = isotonic_regression(cells.by_outcome[:, 1] / cells.weight, weights=cells.weight)
        ends = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
        if outcomes.class_bins is None:
            rate = outcomes.totals.mean("happened")
            shares = [1 - rate, rate] if positive else [rate, 1 - rate]
        else:
            shares = (outcomes.class_bins.sums[0, :, :, 1].sum(1) / cells.total).tolist()
        rows = outcomes.totals.effective_rows("correct")
        return cls(
            tuple(cells.log_odds[ends].tolist()), tuple(fit.x[ends].tolist()), tuple(shares), rows
        )


def estimate_accuracy(source: RowSource, model: AccuracyModel | None) -> Estimate:
    """The reference vouches for 1% of flagged rows. Any more are taken to be right by chance.

    The interval runs from those rows all being wrong to their being as good as their scores, and
    is widened by the sampling error of the batch's outcomes and of the reference.
    """
    if model is None:
        raise Undefined(f"the reference has fewer than {_LEAST_ROWS} labelled rows")
    totals = source.total(partial(_totals, model))
    flagged = totals.mean("flagged")
    if flagged > _MOST_FLAGGED:
        raise Undefined("most rows are unlike the reference, so their scores say nothing")
    doubted = max(1 - FLAG_LEVEL / flagged, 0) if flagged else 0
    trusting = totals.mean("right")
    without = trusting - doubted * totals.mean("flagged_right")
    rows = 1 / (1 / totals.effective_rows("right") + 1 / model.effective_rows)
    error = math.sqrt(max(totals.mean("variance"), 1 / rows) / rows)
    margin = min(totals.critical * error, 1) if math.isfinite(totals.critical) else 1
    value = without + doubted * totals.mean("flagged_chance")
    return Estimate(value, error, max(without - margin, 0), min(max(trusting, value) + margin, 1))


def _totals(model: AccuracyModel, predictions: Predictions) -> Totals:
    def of_block(block: Predictions) -> Totals:
        rows = describe_rows(block)
        predicted = to_array(rows.predicted)
        right = np.interp(to_array(rows.event.log_odds)[:, 0], model.log_odds, model.rates)
        if block.scale.binary:
            right = np.where(predicted == block.scale.positive, right, 1 - right)
        flagged = np.zeros(len(block)) if block.novelty is None else block.novelty <= FLAG_LEVEL
        values = {
            "right": right,
            "variance": right * (1 - right),
            "flagged": flagged,
            "flagged_right": flagged * right,
            "flagged_chance": flagged * np.array(model.class_shares)[predicted],
        }
        tensors = {name: to_tensor(column) for name, column in values.items()}
        return Totals.of(tensors, to_tensor(block.weight_array()), block.clusters)

    return add_up(map(of_block, predictions.blocks()))
