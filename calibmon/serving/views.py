"""Rows as the novelty score sees them: a bounded number of values, whatever the input's size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from .arrays import Array, as_type, beside, library_of

WIDTH = 1024


@dataclass(frozen=True)
class View:
    """The arrays may be tensors on a device, except where views are added."""

    numbers: Array  # rows x values, with NaN for missing ones
    texts: pd.DataFrame
    hidden: Array | None

    def take(self, rows: Array | slice) -> "View":
        hidden = None if self.hidden is None else self.hidden[rows]
        return View(self.numbers[rows], self.texts.iloc[rows], hidden)

    def converted(self, convert: Callable[[Any], Any]) -> "View":
        hidden = None if self.hidden is None else convert(self.hidden)
        return View(convert(self.numbers), self.texts, hidden)

    def __add__(self, other: "View") -> "View":
        layers = [layer for layer in (self.hidden, other.hidden) if layer is not None]
        return View(
            np.concatenate([self.numbers, other.numbers]),
            pd.concat([self.texts, other.texts], ignore_index=True),
            np.concatenate(layers) if len(layers) == 2 else None,
        )


def holds_tensors(column: pd.Series) -> bool:
    return column.dtype == object and len(column) > 0 and np.ndim(column.iloc[0]) > 0


def view_of(
    data: Any, numeric: Sequence[Any], categorical: Sequence[Any], hidden: Any, rows: int
) -> View:
    """`data` is what the model takes: a frame, a dictionary of arrays, an array or a tensor."""
    names = [*numeric, *categorical]
    if not names:
        data = pd.DataFrame(index=range(rows))
    elif isinstance(data, dict):
        data = pd.DataFrame({name: list(values) for name, values in data.items()})
    elif not isinstance(data, pd.DataFrame) and categorical:
        data = pd.DataFrame(np.reshape(data, (rows, -1)), columns=names)
    if not isinstance(data, pd.DataFrame):
        numbers, texts = library_of(data).reshape(data, (rows, -1)), pd.DataFrame(index=range(rows))
    elif not categorical and not set(numeric) <= set(data.columns):  # a tensor in another form
        numbers, texts = _numbers(data), data.iloc[:, :0]
    else:
        data = data.set_axis(names, axis=1) if data.shape[1] == len(names) == 1 else data
        numbers, texts = _numbers(data[list(numeric)]), data[list(categorical)]
    hidden = None if hidden is None else fold(hidden)
    return View(fold(numbers), texts.reset_index(drop=True), hidden)


def _numbers(frame: pd.DataFrame) -> Array:
    if not any(holds_tensors(frame[name]) for name in frame.columns[frame.dtypes == "object"]):
        return frame.to_numpy(np.float64, na_value=np.nan)
    parts = (
        np.stack(c.to_numpy()) if holds_tensors(c) else c.to_numpy(float) for _, c in frame.items()
    )
    return np.hstack([part.reshape(len(frame), -1) for part in parts])


def fold(values: Any) -> Array:
    """Return at most WIDTH columns. Summing wider rows with fixed random signs keeps distances."""
    rows, width = values.shape
    sparse = hasattr(values, "tocoo")
    if width <= WIDTH:
        return as_type(values.toarray() if sparse else values, "float64")
    if sparse:
        cells = values.tocoo()
        slots = cells.row.astype(np.int64) * WIDTH + cells.col % WIDTH
        return np.bincount(slots, cells.data * _signs(cells.col), rows * WIDTH).reshape(rows, WIDTH)
    library, signed = library_of(values), values * beside(values, _signs_of_columns(width))
    signed = np.nan_to_num(signed, copy=False) if library is np else signed.nan_to_num_()
    whole = width - width % WIDTH
    folded = signed[:, :whole].reshape(rows, -1, WIDTH).sum(1, dtype=library.float64)
    folded[:, : width - whole] += signed[:, whole:]
    return folded


@lru_cache(maxsize=4)
def _signs_of_columns(width: int) -> Array:
    return _signs(np.arange(width))


def _signs(positions: Array) -> Array:
    """A hash, since a random generator's stream may change between NumPy versions."""
    mixed = (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(mixed >> np.uint64(63), np.float32(1), np.float32(-1))
