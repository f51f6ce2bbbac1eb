"""The AUROC of each class against the rest is worked out here, for all classes at once."""

from functools import cached_property, partial

import numpy as np
import torch

from calibmon.errors import Undefined
from calibmon.stats.arrays import Array
from calibmon.stats.class_sums import CELLS, SLOTS, class_slots
from calibmon.stats.classes import UNLABELLED
from calibmon.stats.estimate import Estimate
from calibmon.stats.histogram import Histogram, KeptRows
from calibmon.stats.logistic import ONE_OUTCOME
from calibmon.stats.predictions import Predictions, RowSource, add_up
from calibmon.stats.ranking import area_under, auroc_estimate, placements, wins_within
from calibmon.stats.rows import class_forecasts, describe_rows
from calibmon.stats.totals import Totals


class ClassRanking:
    """`areas` has each class's AUROC, and NaN for a class with one outcome."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self.areas = _exact_areas(histogram.kept) if histogram.kept else self._areas_by_cell()

    def macro_auroc(self, source: RowSource | None) -> Estimate:
        """Average over the classes that occur.

        One row counts in every class's area, so the interval needs a second pass over `source`.
        """
        defined = np.isfinite(self.areas)
        if not defined.any():
            raise Undefined(ONE_OUTCOME)
        area = float(self.areas[defined].mean())
        if source is None:
            return Estimate(area)
        weights = [self._spread(each)[defined] for each in self._histogram.sums[0].T]
        scale = (weights[0][0].sum() + weights[1][0].sum()) / defined.sum()
        influence = np.zeros((2, len(defined), SLOTS))
        for outcome, placed in enumerate(placements(*weights)):
            influence[outcome, defined, self._layout[0]] = placed * scale
        totals = source.total(partial(_influence_totals, influence))
        return auroc_estimate(area, totals.error("auroc"), totals.critical)

    def _areas_by_cell(self) -> Array:
        by_outcome, sum_x, sum_xx = self._histogram.sums[:3]
        wins, shared = np.zeros(len(by_outcome)), np.flatnonzero(by_outcome[:, 1])
        wins[shared] = wins_within(by_outcome[shared], sum_x[shared], sum_xx[shared])
        return area_under(*map(self._spread, (by_outcome[:, 0], by_outcome[:, 1], wins)))

    @cached_property
    def _layout(self) -> tuple[slice, Array]:
        """Find the span of cells that any class uses, and each occupied cell's place within it."""
        events, cells = np.divmod(self._histogram.occupied, CELLS)
        span = slice(cells.min(), cells.max() + 1)
        return span, events * (span.stop - span.start) + (cells - span.start)

    def _spread(self, values: Array) -> Array:
        """Lay a value for each occupied cell out as classes x cells."""
        span, places = self._layout
        dense = np.zeros((self._histogram.events, span.stop - span.start))
        dense.ravel()[places] = values
        return dense


def _exact_areas(kept: tuple[KeptRows, ...]) -> Array:
    ranks = np.concatenate([piece.rank.T for piece in kept], axis=1)
    happened = np.concatenate([piece.happened.T for piece in kept], axis=1)
    weights = np.concatenate([piece.weights for piece in kept])
    differing = weights if np.ptp(weights) else None
    return np.array([_exact_area(*each, differing) for each in zip(ranks, happened, strict=True)])


def _exact_area(ranks: Array, happened: Array, weights: Array | None) -> float:
    """Look the positives up among all rows. Equal weights need no sort that carries them along."""
    rows = np.flatnonzero(happened)
    if not 0 < len(rows) < len(ranks):
        return np.nan
    if weights is None:
        own, rising = np.sort(ranks[rows]), np.sort(ranks)
        beaten = (np.searchsorted(rising, own) + np.searchsorted(rising, own, "right")).mean() / 2
        return float((beaten - len(own) / 2) / (len(ranks) - len(own)))
    order = np.argsort(ranks)
    own, rising = ranks[rows], ranks[order]
    below = np.concatenate([[0], np.cumsum((weights * ~happened)[order])])
    beaten = below[np.searchsorted(rising, own)] + below[np.searchsorted(rising, own, "right")]
    return min(float(np.average(beaten, weights=weights[rows]) / (2 * below[-1])), 1.0)


def _influence_totals(influence: Array, predictions: Predictions) -> Totals:
    lookup = predictions.on_device(influence.ravel())

    def of_stretch(stretch: Predictions) -> Totals:
        labels, rows = stretch.on_device(stretch.labels), describe_rows(stretch)
        values = [
            lookup.take(class_slots(forecasts.log_odds, labels[block])).sum(1)
            for block, forecasts in class_forecasts(rows, stretch.score_spec)
        ]
        return Totals.of({"auroc": torch.cat(values)}, stretch.device_weights(), stretch.clusters)

    labelled = (each.where(each.labels != UNLABELLED) for each in predictions.stretches())
    return add_up(of_stretch(stretch) for stretch in labelled if len(stretch))
