"""What the three kinds of alarm have in common."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from calibmon.stats.arrays import Array
from calibmon.stats.grouping import Group
from calibmon.stats.measure import Summaries

Kind = Literal["calibration", "confidence", "ood"]


@dataclass(frozen=True)
class WindowTests:
    """Holds one test for each window of recent batches."""

    effect: Array  # by how much things are worse than on the reference
    error: Array  # that figure's standard error
    p_value: Array  # counting the reference's sampling error, which no window averages out
    evidence: Array  # the sums that each test rests on


class Detector(Protocol):
    """Compares one group of rows with the same group of the reference."""

    material: ClassVar[float]  # the least effect that is worth an alarm

    def evidence(self, summaries: Summaries, group: Group) -> Array | None:
        """Return numbers that add up across batches, or None if the batch says nothing."""

    def could_alarm(self, windows: Array, level: float) -> bool:
        """Tell cheaply whether `test` is worth running, for p-values below `level`."""

    def test(self, windows: Array) -> WindowTests:
        """Look for harm in each row of summed evidence."""

    def test_recovery(self, windows: Array) -> WindowTests:
        """Measure each window by evidence that cannot understate harm."""

    def describe(self, evidence: Array, subject: str) -> tuple[str, str]:
        """Return the direction and size of the change, and the next step."""
