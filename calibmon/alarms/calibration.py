"""Has calibration become worse than on the reference?"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy.special import expit, xlogy

from calibmon.alarms.clustering import borrowed_rows, correlation_in
from calibmon.alarms.detector import WindowTests
from calibmon.errors import Undefined
from calibmon.stats.arrays import Array
from calibmon.stats.cells import Cells
from calibmon.stats.logistic import fit_line, fit_shift
from calibmon.stats.summary import Summary

_LEAST_OF_EACH_OUTCOME = 10


@dataclass(frozen=True)
class CalibrationDetector:
    """A score test of a shift and a tilt away from the reference's own calibration line.

    Evidence is the score (2 numbers) and the second (3) and third (4) cumulants that it has if
    nothing changed, all divided by the batch's design effect.
    """

    material: ClassVar[float] = 0.15  # root mean square, in log-odds

    intercept: float
    slope: float
    centre: float
    ends: tuple[float, float]  # log-odds are held between these, so that no one row decides
    information: tuple[float, ...] = ()  # the reference's second cumulants
    correlation: float = 0.0

    @classmethod
    def of(cls, summary: Summary) -> "CalibrationDetector | None":
        if summary.outcomes is None:
            return None
        cells = Cells(summary.outcomes.histogram)
        if cells.by_outcome.sum(0).min() < _LEAST_OF_EACH_OUTCOME * cells.typical_weight:
            return None
        intercept, slope = fit_shift(cells).value, 1.0
        with suppress(Undefined):
            line = fit_line(cells)
            intercept, slope = line.intercept.value, line.slope.value
        expected = expit(intercept + slope * cells.log_odds)
        variance = cells.weight * expected * (1 - expected) + 1e-300
        centre = float(np.average(cells.log_odds, weights=variance))
        low, high = cells.quantiles([0.005, 0.995])
        detector = cls(intercept, slope, centre, (float(low), float(high)))
        sums, design_effect = detector._sums(cells)
        correlation = correlation_in(summary.outcomes.totals, design_effect / cells.typical_weight)
        information = tuple((sums[2:5] / design_effect).tolist())
        return replace(detector, information=information, correlation=correlation)

    def evidence(self, summary: Summary) -> Array | None:
        if summary.outcomes is None:
            return None
        cells = Cells(summary.outcomes.histogram)
        # Labels of one outcome only, with more to come, show which arrive first and nothing else.
        if summary.labelled_rows < summary.rows and not cells.by_outcome.any(0).all():
            return None
        sums, design_effect = self._sums(cells)
        rows = borrowed_rows(summary.outcomes.totals, self.correlation)
        return sums / (cells.total / rows if rows else design_effect)

    def _sums(self, cells: Cells) -> tuple[Array, float]:
        """And their design effect."""
        expected = expit(self.intercept + self.slope * cells.log_odds)
        powers = np.vander(np.clip(cells.log_odds, *self.ends) - self.centre, 4, increasing=True)
        variance = cells.weight * expected * (1 - expected)
        sums = [
            (cells.by_outcome[:, 1] - cells.weight * expected) @ powers[:, :2],
            variance @ powers[:, :3],
            variance * (1 - 2 * expected) @ powers,
        ]
        return np.concatenate(sums), float(
            cells.design_effect(cells.residuals(expected, powers[:, :2])).max()
        )

    def test(self, windows: Array) -> WindowTests:
        information, change, skew = self._change(windows)
        reference = _matrices(np.array([self.information]))
        covariance = np.linalg.inv(information) + np.linalg.inv(reference)
        statistic = _square(change, np.linalg.inv(covariance))
        weight_ratio = _square(change, information) / (_square(change, reference) + 1e-300)
        statistic *= _tail_factor(skew, weight_ratio + 1e-9)
        change *= (np.log1p(skew) / skew)[:, None]
        metric = information / information[:, :1, :1]
        before = np.broadcast_to(
            [self.intercept + (self.slope - 1) * self.centre, self.slope - 1], change.shape
        )
        worsening = np.maximum(_square(before + change, metric) - _square(before, metric), 0)
        effect = np.sqrt(np.minimum(_square(change, metric), worsening))
        return WindowTests(effect, 1 / np.sqrt(information[:, 0, 0]), np.exp(-statistic / 2))

    def describe(self, evidence: Array, subject: str) -> tuple[str, str]:
        (information,), (change,), (skew,) = self._change(evidence[None])
        shift, tilt = change * np.log1p(skew) / skew
        middle = information[0, 1] / information[0, 0]
        spread = np.sqrt(max(information[1, 1] / information[0, 0] - middle**2, 0))
        shift += tilt * middle
        parts = []
        if abs(shift) >= abs(tilt) * spread / 2:
            parts.append(
                f"{subject} has moved too {'low' if shift > 0 else 'high'}, by {abs(shift):.2f} in "
                "log-odds"
            )
        if tilted := abs(tilt) * spread >= abs(shift) / 2:
            parts.append(
                f"the slope has gone from {self.slope:.2f} to about {self.slope + tilt:.2f}"
            )
        method = "auto" if tilted or abs(self.slope - 1) > 0.1 else "intercept"
        return (
            f"Calibration has become worse: {', and '.join(parts)}",
            f"calibmon recalibrate --method {method}",
        )

    def _change(self, windows: Array) -> tuple[Array, Array, Array]:
        """The information, one Newton step from the reference's line, and the skew along it."""
        information = _matrices(windows[:, 2:5])
        change = np.linalg.solve(information, windows[:, :2, None])[:, :, 0]
        shift, tilt = change.T
        cubes = np.column_stack([shift**3, 3 * shift**2 * tilt, 3 * shift * tilt**2, tilt**3])
        skew = (cubes * windows[:, 5:]).sum(1) / (_square(change, information) + 1e-300)
        return information, change, np.maximum(skew, 1e-3)


def _matrices(cumulants: Array) -> Array:
    # The ridge serves models whose scores are all the same, and windows without rows.
    ridge = 1e-6 * cumulants[:, :1, None] + 1e-9
    return cumulants[:, [[0, 1], [1, 2]]] + ridge * np.eye(2)


def _square(vectors: Array, matrices: Array) -> Array:
    return (vectors[:, None, :] @ matrices @ vectors[:, :, None])[:, 0, 0]


def _tail_factor(excess: Array, ratio: Array) -> Array:
    """The deviance over the normal statistic, for two Poisson counts with this much skew.

    Rare events have a long tail that the normal approximation would take for a change. `excess`
    is the window's rate over the reference's, less 1, and `ratio` that of their sizes.
    """
    pooled = np.log1p(ratio * excess / (ratio + 1))
    deviance = 2 * (ratio * (xlogy(1 + excess, 1 + excess) - (1 + excess) * pooled) - pooled)
    return np.clip(deviance / (excess**2 * ratio / (ratio + 1)), 0, 1)
