"""The promise that the rows accepted without review have few enough errors."""

from dataclasses import dataclass

from .arrays import Values

DIGITS = 12  # of a threshold, since libraries may round a confidence's last ones differently


@dataclass(frozen=True)
class Promise:
    threshold: float  # of the confidence in the label that is given
    max_error: float

    def accepts(self, confidence: Values) -> Values:
        return confidence >= self.threshold - 0.1**DIGITS / 2
