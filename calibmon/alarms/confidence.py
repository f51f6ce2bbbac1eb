"""Has the distribution of confidence drifted from the reference's?"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from calibmon.alarms.clustering import borrowed_rows, correlation_of
from calibmon.alarms.detector import WindowTests
from calibmon.stats.arrays import Array, ratio
from calibmon.stats.drift import Confidence
from calibmon.stats.grouping import Group
from calibmon.stats.measure import Summaries
from calibmon.stats.summary import Summary

_SHARES = np.linspace(0.05, 0.95, 19)


@dataclass(frozen=True)
class ConfidenceDetector:
    """Applies Kolmogorov and Smirnov's test at the reference's quantiles.

    Evidence is the effective rows, and that many times the mean and each cumulative share.
    """

    material: ClassVar[float] = 0.1  # the share of rows that has moved across a quantile

    cells: tuple[int, ...]
    shares: tuple[float, ...]
    mean: float
    effective_rows: float
    correlation: float

    @classmethod
    def of(cls, summary: Summary) -> "ConfidenceDetector | None":
        if summary.confidence is None:
            return None
        confidence = Confidence.of(summary.confidence)
        cumulative = confidence.cumulative()
        # Both sides of each quantile, for models that give few distinct scores.
        at = np.searchsorted(cumulative, _SHARES - 1e-9)
        cells = np.concatenate([at - 1, at])
        shares = tuple(cumulative[cells].tolist())
        return cls(
            tuple(cells.tolist()),
            shares,
            confidence.mean.value,
            confidence.effective_rows,
            correlation_of(summary.confidence.totals, "confidence"),
        )

    def evidence(self, summaries: Summaries, group: Group) -> Array | None:
        summary = summaries.by_group[group]
        if summary.confidence is None:
            return None
        totals = summary.confidence.totals
        shares = np.cumsum(summary.confidence.cells)[list(self.cells)] / totals.weight
        rows = borrowed_rows(totals, self.correlation) or totals.effective_rows("confidence")
        return rows * np.array([1, totals.mean("confidence"), *shares])

    def could_alarm(self, windows: Array, level: float) -> bool:
        return True  # The test itself is cheap.

    def test(self, windows: Array) -> WindowTests:
        rows = windows[:, 0]
        gap = np.abs(ratio(windows[:, 2:], windows[:, :1]) - self.shares).max(1)
        paired_rows = rows * self.effective_rows / (rows + self.effective_rows)
        error = ratio(np.array(0.5), np.sqrt(rows), np.inf)
        return WindowTests(gap, error, 2 * np.exp(-2 * paired_rows * gap**2), windows)

    test_recovery = test

    def describe(self, evidence: Array, subject: str) -> tuple[str, str]:
        gaps = evidence[2:] / evidence[0] - self.shares
        gap = gaps[np.abs(gaps).argmax()]
        return (
            f"Confidence has drifted {'down' if gap > 0 else 'up'}: {abs(gap):.0%} of rows have "
            f"moved, and the mean went from {self.mean:.3f} to {evidence[1] / evidence[0]:.3f}",
            "see in the batch's report which inputs moved, and add outcomes with calibmon labels",
        )
