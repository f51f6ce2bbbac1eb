"""A fine histogram of forecasts over log-odds, by outcome. Fits and intervals work on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from calibmon.stats.arrays import Array, to_array
from calibmon.stats.rows import Forecasts

# Cells widen with distance from even odds, so that logits of 0.01 and of 10,000 are both resolved.
_LINEAR_RANGE = 0.25
_LOG_RANGE = 16
# Beyond this distance, which is a logit of 300,000, fine cells widen further to reach 1e12.
_KNEE, _WIDENING = 14, 8
FINE = 256  # cells per e-fold
COARSE = 32  # for the one-against-rest forecasts of every class

# Rank statistics are exact while the rows are this few, and come from the cells beyond.
EXACT_ROWS = 2**18
_EXACT_VALUES = 2**22


def cell_count(resolution: int) -> int:
    return 2 * _LOG_RANGE * resolution


def cell_of(log_odds: torch.Tensor, resolution: int, first: Any = 0) -> torch.Tensor:
    """Number each value's cell from `first`, which is a number or a tensor with one per column."""
    half = _LOG_RANGE * resolution
    # `rsub(x, b, alpha=-a)` gives a x + b in one pass.
    distance = torch.rsub(log_odds.abs(), 1, alpha=-1 / _LINEAR_RANGE).log_()
    if resolution == FINE:
        distance -= (distance - _KNEE).relu_().mul_(1 - 1 / _WIDENING)
    distance.clamp_(max=(half - 0.5) / resolution).copysign_(log_odds)
    return torch.rsub(distance, first + half, alpha=-resolution).long()


def cell_centres(cells: Array, resolution: int) -> Array:
    position = (cells + 0.5) / resolution - _LOG_RANGE
    distance = np.abs(position)
    if resolution == FINE:
        distance += (distance - _KNEE).clip(0) * (_WIDENING - 1)
    return np.sign(position) * np.expm1(distance) * _LINEAR_RANGE


def addends(forecasts: Forecasts, weights: torch.Tensor | None) -> Iterator[torch.Tensor]:
    """Yield what each forecast adds to `Histogram.sums`. Without weights, w^2 is left out."""
    log_odds, probability = forecasts.log_odds, forecasts.probability
    if weights is None:
        yield from (log_odds.new_ones(1), log_odds, log_odds * log_odds, probability)
        return
    column = weights[:, None]
    yield column
    yield (weighted := log_odds * column)
    yield weighted * log_odds
    yield probability * column
    yield column**2


def sum_by(index: torch.Tensor, values: torch.Tensor, size: int) -> Array:
    return to_array(_bincount(index, values, size))


def _bincount(index: torch.Tensor, values: torch.Tensor, size: int) -> torch.Tensor:
    index, values = index.flatten(), values.expand_as(index).flatten()
    if torch.are_deterministic_algorithms_enabled():  # on CUDA, bincount then refuses to run
        return values.new_zeros(size).index_add_(0, index, values)
    return torch.bincount(index, values, size)


@dataclass(frozen=True)
class KeptRows:
    rank: Array
    probability: Array | None  # the classes need only their ranks
    happened: Array
    weights: Array


@dataclass(frozen=True)
class Histogram:
    """Adds up over chunks."""

    rows: int
    resolution: int
    occupied: Array  # rising indices into events x cells
    sums: Array  # (w, w x, w x^2, w p, w^2) x occupied cells x outcomes; x is the log-odds
    lowest: Array  # outcomes x events: the exact ends of the log-odds, which show separation
    highest: Array
    kept: tuple[KeptRows, ...]  # empty once the rows are too many
    cluster_entries: tuple[tuple[Array, Array, Array], ...]  # cluster key, slot, weight

    @classmethod
    def of(
        cls,
        event: Forecasts,
        happened: torch.Tensor,
        weights: torch.Tensor | None,
        clusters: Array | None,
    ) -> "Histogram":
        """Count the forecasts of one event, in fine cells."""
        log_odds, rows = event.log_odds, len(happened)
        slots, size = cell_of(log_odds, FINE).mul_(2).add_(happened), cell_count(FINE) * 2
        dense = torch.stack([_bincount(slots, values, size) for values in addends(event, weights)])
        others = (happened, ~happened)
        lowest, highest = to_array(
            torch.stack(
                [log_odds.masked_fill(other, math.inf).amin(0) for other in others]
                + [log_odds.masked_fill(other, -math.inf).amax(0) for other in others]
            )
        ).reshape(2, 2, 1)
        is_kept = are_few(rows, 1)
        kept: tuple[KeptRows, ...] = ()
        entries: tuple[tuple[Array, Array, Array], ...] = ()
        if is_kept or clusters is not None:
            each = np.ones(rows) if weights is None else to_array(weights)
            entries = () if clusters is None else ((clusters, to_array(slots)[:, 0], each),)
        if is_kept:
            rank, probability, outcome = map(to_array, (event.rank, event.probability, happened))
            kept = (KeptRows(rank, probability, outcome, each),)
        occupied, sums = occupied_sums(dense.view(len(dense), -1, 2))
        return cls(rows, FINE, occupied, sums, lowest, highest, kept, entries)

    def __add__(self, other: "Histogram") -> "Histogram":
        rows = self.rows + other.rows
        occupied, sums = add_sparse(self.occupied, self.sums, other.occupied, other.sums)
        return Histogram(
            rows,
            self.resolution,
            occupied,
            sums,
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
            self.kept + other.kept if are_few(rows, self.events) else (),
            self.cluster_entries + other.cluster_entries,
        )

    @property
    def events(self) -> int:
        return int(self.lowest.shape[1])


def occupied_sums(dense: torch.Tensor) -> tuple[Array, Array]:
    """Bring the cells that hold any weight to the host. `dense` is `addends` x cells x outcomes."""
    occupied = (dense[0, :, 0] + dense[0, :, 1]).nonzero()[:, 0]
    sums = dense[:, occupied]
    if len(sums) == 4:  # Weights of 1 are their own squares.
        sums = torch.cat([sums, sums[:1]])
    return to_array(occupied), to_array(sums.contiguous())


def add_sparse(
    keys: Array, sums: Array, other_keys: Array, other_sums: Array
) -> tuple[Array, Array]:
    """Add two arrays whose second axis follows rising keys."""
    both = np.sort(np.concatenate([keys, other_keys]), kind="stable")
    union = both[np.diff(both, prepend=-1) > 0]

    def spread(own_keys: Array, own_sums: Array) -> Array:
        # Gathering is faster than assigning to scattered places.
        sources = np.full(len(union), -1)
        sources[np.searchsorted(union, own_keys)] = np.arange(len(own_keys))
        spread_out = np.take(own_sums, sources, axis=1, mode="clip")
        spread_out[:, sources < 0] = 0
        return spread_out

    added = spread(keys, sums)
    added += spread(other_keys, other_sums)
    return union, added


def are_few(rows: int, events: int) -> bool:
    return rows <= EXACT_ROWS and rows * events <= _EXACT_VALUES
