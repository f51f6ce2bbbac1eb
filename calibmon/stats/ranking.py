"""Statistics of the order of the scores."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtr

from calibmon.errors import Undefined
from calibmon.stats import estimate
from calibmon.stats.arrays import Array, ratio
from calibmon.stats.cells import Cells
from calibmon.stats.estimate import Estimate
from calibmon.stats.logistic import ONE_OUTCOME


@dataclass(frozen=True)
class Ranked:
    """Distinct scores in rising order or, when the rows are many, the histogram's cells."""

    negatives: Array
    positives: Array
    expected: Array  # the sum of the probabilities
    tie_wins: Array | float  # how often a positive outranks a negative of the same entry

    @classmethod
    def of(cls, cells: Cells) -> "Ranked":
        rows = cells.exact_rows()
        if rows is None:
            negatives, positives = cells.by_outcome.T
            return cls(negatives, positives, cells.probability * cells.weight, _wins_within(cells))
        rank, probability, happened, weights = rows
        order = np.argsort(rank)
        rank, weights, happened = rank[order], weights[order], happened[order]
        starts = np.flatnonzero(np.concatenate([[True], rank[1:] != rank[:-1]]))
        parts = (~happened, happened, probability[order])
        negatives, positives, expected = (np.add.reduceat(weights * part, starts) for part in parts)
        return cls(negatives, positives, expected, 0.5)

    def auroc(self) -> float:
        pairs = self.negatives.sum() * self.positives.sum()
        if pairs == 0:
            raise Undefined(ONE_OUTCOME)
        beaten = np.cumsum(self.negatives) - self.negatives * (1 - self.tie_wins)
        return min(float(self.positives @ beaten / pairs), 1.0)

    def equal_mass_gaps(self, bins: int) -> Array:
        """Each bin's signed part of the ECE. Tied rows are shared between bins in proportion."""
        weight = np.concatenate([[0], np.cumsum(self.negatives + self.positives)])
        gap = np.concatenate([[0], np.cumsum(self.positives - self.expected)])
        return np.diff(np.interp(np.linspace(0, weight[-1], bins + 1), weight, gap)) / weight[-1]


def _wins_within(cells: Cells) -> Array:
    """From each outcome's mean and variance inside the cell."""
    means = ratio(cells.sum_x, cells.by_outcome)
    variances = np.maximum(ratio(cells.sum_xx, cells.by_outcome) - means**2, 0)
    rounding = 1e-7 * (1 + np.abs(cells.log_odds))
    return ndtr((means[:, 1] - means[:, 0]) / (np.sqrt(variances.sum(1)) + rounding))


def auroc_influence(cells: Cells) -> Array:
    """DeLong's placements, centred: cells x outcomes."""
    totals = cells.by_outcome.sum(0)
    shares = cells.by_outcome / totals
    below = np.cumsum(shares, axis=0) - shares / 2
    placements = np.column_stack([1 - below[:, 1], below[:, 0]])
    return (placements - shares[:, 1] @ below[:, 0]) / totals


def auroc_estimate(area: float, error: float, critical: float) -> Estimate:
    """With an interval that is symmetric in log-odds, so that it stays inside 0 and 1."""
    if not 0 < area < 1 or not math.isfinite(error * critical) or error == 0:
        return Estimate(area)
    ends = estimate.symmetric(float(logit(area)), error / (area * (1 - area)), critical)
    assert ends.low is not None and ends.high is not None
    return Estimate(area, error, float(expit(ends.low)), float(expit(ends.high)))


def binary_auroc(cells: Cells, ranked: Ranked) -> Estimate:
    area = ranked.auroc()
    error = float(np.linalg.norm(cells.unit_totals(auroc_influence(cells))))
    return auroc_estimate(area, error, cells.critical)
