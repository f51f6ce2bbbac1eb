"""The one place where a correction is applied."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def log_softmax(logits: Array) -> Array:
    centred = logits - logits.max(1, keepdims=True)
    return centred - np.log(np.exp(centred).sum(1, keepdims=True))


@dataclass(frozen=True)
class Correction:
    """Corrected logits = logits / temperature + biases."""

    output: str  # what the wrapped model's scores are: "probabilities" or "logits"
    classes: tuple[bool | int | float | str, ...]
    positive: int | None
    epsilon: float
    normalised: bool = False  # the logits are log-probabilities, and must remain so
    method: str = "none"
    temperature: float = 1.0
    biases: tuple[float, ...] = ()  # one per class, or none

    @property
    def keeps_classes(self) -> bool:
        return not any(self.biases)

    def then(self, method: str, temperature: float, biases: tuple[float, ...]) -> "Correction":
        """The single correction that equals this one followed by another."""
        earlier = np.array(self.biases or 0.0) / temperature
        combined = (
            tuple((earlier + np.array(biases or 0.0)).tolist()) if biases or self.biases else ()
        )
        temperature *= self.temperature
        if combined:
            method = "intercept" if temperature == 1 else "platt"
        return replace(self, method=method, temperature=temperature, biases=combined)

    def uncorrected_logits(self, scores: Array) -> Array:
        """A float64 column per class. A single column of scores belongs to the second class."""
        scores = np.asarray(scores, dtype=np.float64)
        if self.output == "logits":
            return scores if scores.shape[1] > 1 else np.hstack([np.zeros_like(scores), scores])
        if self.positive is not None:
            # Two classes have one degree of freedom, so one column or two give the same answer.
            column = self.positive if scores.shape[1] == 2 else 1
            own = scores[:, min(column, scores.shape[1] - 1)]
            scores = np.column_stack([1 - own, own] if column else [own, 1 - own])
        logits = np.log(np.where(scores <= 0, self.epsilon, scores))
        logits[scores >= 1] = math.log1p(-self.epsilon)
        return logits

    def logits(self, scores: Array) -> Array:
        scaled = self.uncorrected_logits(scores) / self.temperature
        return scaled + self.biases if self.biases else scaled

    def probabilities(self, scores: Array) -> Array:
        return self._keep_top(softmax(self.logits(scores)), scores)

    def in_form_of(self, scores: Array, output: str | None = None) -> Array:
        """Corrected scores with the shape and type of `scores`, as `output` or as they came."""
        logits, single = self.logits(scores), scores.shape[1] == 1
        if (output or self.output) == "probabilities":
            corrected = softmax(logits)[:, 1:] if single else softmax(logits)
        elif single:
            corrected = logits[:, 1:] - logits[:, :1]
        else:
            corrected = log_softmax(logits) if self.normalised else logits
        corrected = corrected.astype(scores.dtype)
        if not single:
            return self._keep_top(corrected, scores)
        if self.keeps_classes and self.output == "probabilities":
            half = corrected.dtype.type(0.5)
            corrected[(scores > half) & (corrected == half)] = np.nextafter(half, half + half)
        return corrected

    def _keep_top(self, corrected: Array, scores: Array) -> Array:
        """Rounding can tie two classes that were a hair apart; break such ties as before."""
        if self.keeps_classes and scores.shape[1] > 1:
            top = scores.argmax(1)
            rows = np.flatnonzero(corrected.argmax(1) != top)
            highest = corrected[rows].max(1)
            corrected[rows, top[rows]] = np.nextafter(highest, highest.dtype.type(np.inf))
        return corrected
