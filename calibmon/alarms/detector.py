"""What the three kinds of alarm have in common."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from calibmon.stats.arrays import Array
from calibmon.stats.summary import Summary

Kind = Literal["calibration", "confidence", "ood"]


@dataclass(frozen=True)
class WindowTests:
    """One entry per window of recent batches."""

    effect: Array  # by how much things are worse than on the reference
    error: Array  # that figure's standard error
    p_value: Array  # counting the reference's sampling error, which no window averages out


class Detector(Protocol):
    """Compares one group of rows with the same group of the reference."""

    material: ClassVar[float]  # the least effect that is worth an alarm

    def evidence(self, summary: Summary) -> Array | None:
        """`width` numbers that add up across batches, or None if the batch says nothing."""

    def test(self, windows: Array) -> WindowTests:
        """`windows` holds summed evidence, windows x width."""

    def describe(self, evidence: Array, subject: str) -> tuple[str, str]:
        """The direction and size of the change, and the next step."""
