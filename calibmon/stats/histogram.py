"""A fine histogram of forecasts over log-odds, by outcome. Fits and intervals work on it."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from calibmon.stats.arrays import Array, to_array
from calibmon.stats.rows import Forecasts

# Cells widen with distance from even odds, so that logits of 0.01 and of 10,000 are both resolved.
_LINEAR_RANGE = 0.25
_LOG_RANGE = 16
FINE = 256  # cells per e-fold
COARSE = 32  # for the one-against-rest forecasts of every class

# Rank statistics are exact while the rows are this few, and come from the cells beyond.
EXACT_ROWS = 2**18
_EXACT_VALUES = 2**22


def cell_count(resolution: int) -> int:
    return 2 * _LOG_RANGE * resolution


def cell_of(log_odds: torch.Tensor, resolution: int) -> torch.Tensor:
    half = _LOG_RANGE * resolution
    distance = log_odds.abs().div_(_LINEAR_RANGE).add_(1).log_().mul_(resolution)
    return distance.clamp_(max=half - 0.5).copysign_(log_odds).add_(half).long()


def cell_centres(cells: Array, resolution: int) -> Array:
    position = (cells + 0.5) / resolution - _LOG_RANGE
    return np.sign(position) * np.expm1(np.abs(position)) * _LINEAR_RANGE


def slot_of(forecasts: Forecasts, happened: torch.Tensor, resolution: int) -> torch.Tensor:
    """Each forecast's index into a flat events x cells x outcomes array."""
    cells = cell_of(forecasts.log_odds, resolution)
    cells += torch.arange(cells.shape[1], device=cells.device) * cell_count(resolution)
    return cells.mul_(2).add_(happened)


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
    probability: Array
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
        forecasts: Forecasts,
        happened: torch.Tensor,
        weights: torch.Tensor,
        resolution: int,
        clusters: Array | None = None,
    ) -> "Histogram":
        log_odds, column = forecasts.log_odds, weights[:, None]
        rows, events = log_odds.shape
        slots = slot_of(forecasts, happened, resolution)
        size = events * cell_count(resolution) * 2
        weighted = log_odds * column
        addends = (column, weighted, weighted * log_odds, forecasts.probability * column, column**2)
        dense = [_bincount(slots, values, size).view(-1, 2) for values in addends]
        occupied = (dense[0][:, 0] + dense[0][:, 1]).nonzero()[:, 0]
        others = (happened, ~happened)
        kept = (forecasts.rank, forecasts.probability, happened, weights)
        entries = (to_array(slots)[:, 0], to_array(weights)) if clusters is not None else None
        return cls(
            rows=rows,
            resolution=resolution,
            occupied=to_array(occupied),
            sums=to_array(torch.stack([sums.index_select(0, occupied) for sums in dense])),
            lowest=np.stack([to_array(log_odds.masked_fill(o, math.inf).amin(0)) for o in others]),
            highest=np.stack(
                [to_array(log_odds.masked_fill(o, -math.inf).amax(0)) for o in others]
            ),
            kept=(KeptRows(*map(to_array, kept)),) if _few(rows, events) else (),
            cluster_entries=() if clusters is None or entries is None else ((clusters, *entries),),
        )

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
            self.kept + other.kept if _few(rows, self.events) else (),
            self.cluster_entries + other.cluster_entries,
        )

    @property
    def events(self) -> int:
        return int(self.lowest.shape[1])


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


def _few(rows: int, events: int) -> bool:
    return rows <= EXACT_ROWS and rows * events <= _EXACT_VALUES
