"""Answers that name each score's class, because every row lists its classes by rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array


@dataclass(frozen=True)
class Ranking:
    classes: list[Any]
    scores: Array  # a column per class
    _columns: Array  # of each row's entries, in the answer's order
    _is_sorted: bool

    @classmethod
    def of(cls, names: Any, scores: Array) -> "Ranking | None":
        """Return None unless every row of `names` holds the same classes, each once."""
        names = np.asarray(names)
        if names.shape != scores.shape or names.dtype.kind not in "iuUO":
            return None
        classes, columns = np.unique(
            names.astype(str) if names.dtype == object else names, return_inverse=True
        )
        columns = columns.reshape(names.shape)
        if (np.sort(columns) != np.arange(scores.shape[1])).any():
            return None
        by_class = np.take_along_axis(scores, np.argsort(columns), 1)
        return cls(classes.tolist(), by_class, columns, bool((np.diff(scores) <= 0).all()))

    def rearranged(self, new: Array) -> tuple[Array, Array]:
        """Return each row's entries in their new order: where each was, and its new score."""
        scores = np.take_along_axis(new, self._columns, 1)
        places = np.argsort(-scores if self._is_sorted else 0 * scores, kind="stable")
        return places, np.take_along_axis(scores, places, 1)


def entry_keys(answer: Any) -> tuple[Any, Any] | None:
    """Return the keys of the class and the score, if each row is a list of such dictionaries."""
    row = answer[0] if isinstance(answer, list) and answer else None
    if not isinstance(row, list) or not row or not isinstance(row[0], Mapping):
        return None
    numbers = [key for key, value in row[0].items() if isinstance(value, float | np.floating)]
    others = [key for key in row[0] if key not in numbers]
    is_even = len(set(map(len, answer))) == 1
    return (others[0], numbers[0]) if len(numbers) == len(others) == 1 and is_even else None
