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
            wins = wins_within(cells.by_outcome, cells.sum_x, cells.sum_xx)
            return cls(negatives, positives, cells.probability * cells.weight, wins)
        rank, probability, happened, weights = rows
        order = np.argsort(rank)
        rank, weights, happened = rank[order], weights[order], happened[order]
        starts = np.flatnonzero(np.concatenate([[True], rank[1:] != rank[:-1]]))
        parts = (~happened, happened, probability[order])
        negatives, positives, expected = (np.add.reduceat(weights * part, starts) for part in parts)
        return cls(negatives, positives, expected, 0.5)

    def auroc(self) -> float:
        found = float(area_under(self.negatives, self.positives, self.tie_wins))
        if math.isnan(found):
            raise Undefined(ONE_OUTCOME)
        return found

    def equal_mass_gaps(self, bins: int) -> Array:
        """Each bin's signed part of the ECE. Tied rows are shared between bins in proportion."""
        weight = np.concatenate([[0], np.cumsum(self.negatives + self.positives)])
        gap = np.concatenate([[0], np.cumsum(self.positives - self.expected)])
        return np.diff(np.interp(np.linspace(0, weight[-1], bins + 1), weight, gap)) / weight[-1]


def area_under(negatives: Array, positives: Array, tie_wins: Array | float) -> Array:
    """Return the AUROC of weights whose scores rise along the last axis; NaN for one outcome."""
    beaten = np.cumsum(negatives, -1) - negatives * (1 - tie_wins)
    pairs = negatives.sum(-1) * positives.sum(-1)
    return np.minimum(ratio(np.einsum("...s,...s", positives, beaten), pairs, math.nan), 1.0)


def wins_within(by_outcome: Array, sum_x: Array, sum_xx: Array) -> Array:
    """Estimate how often a cell's positives outrank its negatives, from their means and spreads."""
    means = ratio(sum_x, by_outcome)
    variances = np.maximum(ratio(sum_xx, by_outcome) - means**2, 0)
    rounding = 1e-7 * (1 + np.abs(sum_x.sum(1) / by_outcome.sum(1)))
    return ndtr((means[:, 1] - means[:, 0]) / (np.sqrt(variances.sum(1)) + rounding))


def placements(negatives: Array, positives: Array) -> tuple[Array, Array]:
    """Return DeLong's centred placements of a negative and of a positive, over their total weights.

    The last axis runs over cells.
    """
    totals = [weights.sum(-1, keepdims=True) for weights in (negatives, positives)]
    shares = negatives / totals[0], positives / totals[1]
    negatives_below, positives_below = (np.cumsum(share, -1) - share / 2 for share in shares)
    area = (shares[1] * negatives_below).sum(-1, keepdims=True)
    return (1 - positives_below - area) / totals[0], (negatives_below - area) / totals[1]


def auroc_estimate(area: float, error: float, critical: float) -> Estimate:
    """With an interval that is symmetric in log-odds, so that it stays inside 0 and 1."""
    if not 0 < area < 1 or not math.isfinite(error * critical) or error == 0:
        return Estimate(area)
    ends = estimate.symmetric(float(logit(area)), error / (area * (1 - area)), critical)
    assert ends.low is not None and ends.high is not None
    return Estimate(area, error, float(expit(ends.low)), float(expit(ends.high)))


def binary_auroc(cells: Cells, ranked: Ranked) -> Estimate:
    area = ranked.auroc()
    influence = np.column_stack(placements(*cells.by_outcome.T))
    error = float(np.linalg.norm(cells.unit_totals(influence)))
    return auroc_estimate(area, error, cells.critical)
