"""Are too many rows unlike the reference?"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import ndtr, rel_entr

from calibmon.alarms.clustering import borrowed_rows, correlation_of
from calibmon.alarms.detector import WindowTests
from calibmon.stats.arrays import Array, ratio
from calibmon.stats.grouping import Group
from calibmon.stats.measure import Summaries
from calibmon.stats.summary import Summary

_LEAST_ROWS = 50


@dataclass(frozen=True)
class OodDetector:
    """Tests two shares by a one-sided likelihood ratio. Evidence is all and flagged rows."""

    material: ClassVar[float] = 0.02  # the share of rows beyond the reference's

    rows: float
    flagged: float
    correlation: float

    @classmethod
    def of(cls, summary: Summary) -> "OodDetector | None":
        if summary.novelty is None or summary.novelty.totals.rows < _LEAST_ROWS:
            return None
        totals = summary.novelty.totals
        rows = totals.effective_rows("flagged")
        return cls(rows, rows * totals.mean("flagged"), correlation_of(totals, "flagged"))

    def evidence(self, summaries: Summaries, group: Group) -> Array | None:
        summary = summaries.by_group[group]
        if summary.novelty is None:
            return None
        totals = summary.novelty.totals
        rows = borrowed_rows(totals, self.correlation) or totals.effective_rows("flagged")
        return rows * np.array([1, totals.mean("flagged")])

    def could_alarm(self, windows: Array, level: float) -> bool:
        return True  # The test itself is cheap.

    def test(self, windows: Array) -> WindowTests:
        rows, flagged = windows.T
        # The flag's threshold is an order statistic: one more row would have been flagged next.
        known, known_flagged = self.rows + 1, self.flagged + 1
        pooled = (flagged + known_flagged) / (rows + known)
        deviance = 2 * sum(
            rel_entr(hits, total * pooled)
            + rel_entr(np.maximum(total - hits, 0), total * (1 - pooled))
            for hits, total in ((flagged, rows), (known_flagged, known))
        )
        excess = ratio(flagged, rows) - self.flagged / self.rows
        p_value = np.where(excess > 0, ndtr(-np.sqrt(np.maximum(deviance, 0))), 1)
        return WindowTests(excess, ratio(np.sqrt(flagged + 1), rows, np.inf), p_value, windows)

    test_recovery = test

    def describe(self, evidence: Array, subject: str) -> tuple[str, str]:
        return (
            f"Too many rows are unlike the reference: {evidence[1] / evidence[0]:.1%} are flagged, "
            f"up from {self.flagged / self.rows:.1%}",
            "check the strange rows in the batch's report; if they are the new normal, "
            "calibmon init --replace",
        )
