"""How unlike the reference a row is, as a p-value.

No one score sees every kind of strangeness. Each becomes a p-value on held-out reference rows,
their weighted reciprocals are summed, and the sum becomes a p-value on the same rows.

The scores are worked out by the library that holds the rows: NumPy, or torch on any device.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .arrays import Array, as_type, beside, library_of
from .correction import log_softmax
from .versions import FORMAT_VERSION, check_version
from .views import View, fold

FLAG_LEVEL = 0.01

# A score with a small weight decides only when it is extreme, and so dilutes the others less.
WEIGHTS = {
    "input neighbour": 1.0,
    "input nearness": 0.05,
    "range": 0.5,
    "missing": 1.5,
    "category": 0.5,
    "hidden neighbour": 1.0,
    "hidden distance": 0.4,
    "confidence": 0.15,
}
# Where some unfamiliar rows are flagged, more lie just short of the flag: below this p-value.
SUSPECT_LEVEL = 0.15
WITHIN, JUST_OUTSIDE, FAR_OUTSIDE = range(3)
_EXTREME_SPREADS = 3.0  # standard deviations from the mean
_JUST_SPREADS = 2.0  # and beyond the range
_FARTHEST = 1e6
_BLOCK_ROWS = 256  # their distances to the bank fit in a CPU's cache
_DEVICE_BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class Space:
    """Reference rows in coordinates in which each predicted class is round."""

    centre: Array
    whitening: Array
    bank: Array
    spacing: Array  # how far apart the rows lie around each row of the bank

    def place(self, values: Array) -> Array:
        return as_type(values - self.centre, self.whitening.dtype) @ self.whitening

    @cached_property
    def _ordering(self) -> Array:
        """One product with this gives |b|^2 - 2 p.b, which orders the bank as the distance does."""
        return library_of(self.bank).vstack([-2 * self.bank.T, (self.bank**2).sum(1)])

    def nearest(self, points: Array) -> Array:
        library = library_of(points)
        step = _BLOCK_ROWS if library is np else _DEVICE_BLOCK_ROWS
        padded = library.hstack([points, library.ones_like(points[:, :1])])
        blocks = (padded[start : start + step] for start in range(0, len(points), step))
        return library.concatenate([(block @ self._ordering).argmin(1) for block in blocks])

    def distances(self, values: Array) -> tuple[Array, Array]:
        """Measure to the nearest reference row, allowing for sparse regions, and to the centre."""
        library, points = library_of(values), self.place(values)
        nearest = self.nearest(points)
        gap = library.linalg.norm(points - self.bank[nearest], axis=1)
        neighbour = gap / library.sqrt(self.spacing[nearest])
        return _rounded(neighbour), _rounded(library.linalg.norm(points, axis=1))


@dataclass(frozen=True)
class Marginals:
    """Each input column by itself."""

    mean: Array
    spread: Array
    lowest: Array
    highest: Array
    missing_surprise: Array
    categories: list[list[str]]  # per text column, most common first
    category_surprise: list[list[float]]  # with a last entry for an unseen category
    encoded: list[int]  # how many of each column's categories get a coordinate

    def codes(self, texts: pd.DataFrame) -> list[Array]:
        """-1 for an unseen category."""
        spelled = (column.astype(object).fillna("").astype(str) for _, column in texts.items())
        return [
            pd.Index(known).get_indexer(cells)
            for known, cells in zip(self.categories, spelled, strict=True)
        ]

    def standardised(self, numbers: Array) -> Array:
        library = library_of(numbers)
        values = ((numbers - self.mean) / self.spread).clip(-_FARTHEST, _FARTHEST)
        return library.where(library.isnan(values), 0, values)

    def encode(self, numbers: Array, codes: list[Array]) -> Array:
        hot = [
            beside(numbers, code[:, None] == np.arange(count))
            for code, count in zip(codes, self.encoded, strict=True)
        ]
        values = self.standardised(numbers)
        return fold(library_of(numbers).hstack([values, *hot]) if hot else values)

    def beyond_range(self, numbers: Array) -> Array:
        library = library_of(numbers)
        excess = library.maximum(numbers - self.highest, self.lowest - numbers) / self.spread
        return library.fmax(excess - 1e-6, library.zeros_like(self.spread)).clip(max=_FARTHEST)

    def reach(self, numbers: Array) -> Array:
        """Tell whether each row is `WITHIN`, `JUST_OUTSIDE` or `FAR_OUTSIDE` the reference's range.

        The rows of an odd day are often just outside, but hardly ever extreme in many inputs at
        once, which is far outside. A row that is very far out in a few counts as within.
        """
        beyond, inputs = self.beyond_range(numbers), numbers.shape[1]
        extreme = (beyond > 0) | (abs(self.standardised(numbers)) > _EXTREME_SPREADS)
        is_far = extreme.sum(1) >= max(min(round(2 * inputs / 3), 5), inputs // 4, 3)
        is_just = ~is_far & (beyond > 0).any(1) & (beyond <= _JUST_SPREADS).all(1)
        return is_just * JUST_OUTSIDE + is_far * FAR_OUTSIDE

    def missing(self, numbers: Array) -> Array:
        return library_of(numbers).isnan(numbers) * self.missing_surprise

    def rare(self, codes: list[Array]) -> Array:
        pairs = zip(codes, self.category_surprise, strict=True)
        return np.column_stack([np.array(surprise)[code] for code, surprise in pairs])


@dataclass(frozen=True)
class Profile:
    numeric: list[Any]  # the names of the input columns that it reads
    categorical: list[Any]
    marginals: Marginals
    inputs: Space | None
    hidden: Space | None
    held_out: dict[str, Array]  # each score, and "combined", on held-out reference rows, sorted

    def converted(self, convert: Callable[[Array], Any]) -> "Profile":
        """Return a profile whose `scores` takes rows that were converted in the same way."""

        def part(own: Any) -> Any:
            given = {each.name: getattr(own, each.name) for each in fields(own)} if own else {}
            arrays = {name: convert(v) for name, v in given.items() if isinstance(v, np.ndarray)}
            return own and replace(own, **arrays)

        return replace(
            self, marginals=part(self.marginals), inputs=part(self.inputs), hidden=part(self.hidden)
        )

    def scores(self, view: View, logits: Array) -> dict[str, Array]:
        """Higher always means stranger."""
        library, marginals = library_of(logits), self.marginals
        scores = {"confidence": library.round(-library.amax(log_softmax(logits), 1), decimals=9)}
        codes = marginals.codes(view.texts)
        if view.numbers.shape[1]:
            scores["range"] = library.amax(marginals.beyond_range(view.numbers), 1)
            scores["missing"] = library.amax(marginals.missing(view.numbers), 1)
        if codes:
            scores["category"] = beside(logits, marginals.rare(codes).max(1))
        if self.inputs is not None:
            neighbour, distance = self.inputs.distances(marginals.encode(view.numbers, codes))
            # A blank image is strange for lying too near the centre.
            scores |= {"input neighbour": neighbour, "input nearness": -distance}
        if self.hidden is not None and view.hidden is not None:
            neighbour, distance = self.hidden.distances(view.hidden)
            scores |= {"hidden neighbour": neighbour, "hidden distance": distance}
        return scores

    def evidence(self, scores: dict[str, Array], own: bool = False) -> dict[str, Array]:
        """Each score's weight over its p-value. `own` says that these are the held-out rows."""
        return {
            name: WEIGHTS[name] * _reciprocal_p_value(self.held_out[name], values, own)
            for name, values in scores.items()
        }

    def combined(self, scores: dict[str, Array], own: bool = False) -> Array:
        return np.sum(list(self.evidence(scores, own).values()), axis=0)

    def strangeness(self, view: View, logits: Array) -> Array:
        return self.combined(self.scores(view, logits))

    def p_values(self, strangeness: Array, own: bool = False) -> Array:
        return _p_value(self.held_out["combined"], strangeness, own)

    def save(self, path: Path) -> None:
        arrays = {f"held_out/{name}": values for name, values in self.held_out.items()}
        header = {
            "format_version": FORMAT_VERSION,
            "numeric": self.numeric,
            "categorical": self.categorical,
        }
        for part in ("marginals", "inputs", "hidden"):
            for each in fields(getattr(self, part)) if getattr(self, part) else ():
                value = getattr(getattr(self, part), each.name)
                (arrays if isinstance(value, np.ndarray) else header)[f"{part}/{each.name}"] = value
        np.savez(
            path,
            allow_pickle=False,
            header=np.frombuffer(json.dumps(header).encode(), np.uint8),
            **arrays,
        )

    @classmethod
    def load(cls, path: Path) -> "Profile":
        with np.load(path, allow_pickle=False) as archive:
            stored = dict(archive) | json.loads(archive["header"].tobytes())
        check_version(path.name, stored["format_version"])

        def part(name: str) -> dict[str, Any]:
            return {k.partition("/")[2]: v for k, v in stored.items() if k.startswith(f"{name}/")}

        inputs, hidden = (
            Space(**part(name)) if part(name) else None for name in ("inputs", "hidden")
        )
        marginals = Marginals(**part("marginals"))
        return cls(
            stored["numeric"], stored["categorical"], marginals, inputs, hidden, part("held_out")
        )


def _rounded(distances: Array) -> Array:
    """Rounding errors must not order the many rows that repeat a reference row exactly."""
    return library_of(distances).round(as_type(distances, "float32"), decimals=3)


def _p_value(held_out: Array, values: Array, own: bool) -> Array:
    """The share of rows at least as strange, the row itself included."""
    as_strange = len(held_out) - np.searchsorted(held_out, values)
    return as_strange / len(held_out) if own else (as_strange + 1) / (len(held_out) + 1)


def _reciprocal_p_value(held_out: Array, values: Array, own: bool) -> Array:
    """It keeps growing past the strangest held-out row, so that far rows stay apart from near."""
    tail = held_out[-max(5, len(held_out) // 50) :]
    beyond = np.maximum(values - held_out[-1], 0) / max(float((tail - tail[0]).mean()), 1e-3)
    return (1 + beyond.astype(np.float64)) ** 2 / _p_value(held_out, values, own)
