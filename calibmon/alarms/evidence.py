"""What the alarms keep of a batch, and of the reference's periods."""

from dataclasses import dataclass

from calibmon.alarms.detector import Kind


@dataclass(frozen=True)
class Observation:
    """Holds a list for each of a kind's detectors. `signals` ends with those of the scores."""

    sums: list[list[float]]  # filled up with zeros to one width
    signals: list[list[float]]  # the values and then their precisions; empty if there are none
    span: int | None  # the milliseconds that the rows cover, if they have times


Evidence = dict[Kind, Observation]


@dataclass(frozen=True)
class Periods:
    """Holds the signals of the reference's periods of one length, in the order of time."""

    span: int  # their median
    signals: list[list[list[float]]]  # periods x detectors x as in an observation
