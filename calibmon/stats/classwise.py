"""Each class of a multiclass model against the rest."""

import math
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import pandas as pd

from calibmon.errors import Undefined
from calibmon.stats.arrays import Array
from calibmon.stats.bins import Bins
from calibmon.stats.cells import Cells
from calibmon.stats.classes import UNLABELLED, Label
from calibmon.stats.ece import noise_floor, reliability_table
from calibmon.stats.estimate import Estimate
from calibmon.stats.histogram import COARSE, Histogram, cell_count, slot_of
from calibmon.stats.logistic import ONE_OUTCOME, fit_line, fit_shift
from calibmon.stats.predictions import Predictions, RowSource, add_up
from calibmon.stats.ranking import Ranked, auroc_estimate, auroc_influence
from calibmon.stats.rows import describe_rows
from calibmon.stats.summary import class_outcomes
from calibmon.stats.totals import Totals

_WORST = 6


class Classwise:
    """The fits per class are worked out only when their table is asked for."""

    def __init__(self, histogram: Histogram, bins: Bins, classes: tuple[Label, ...]) -> None:
        self._bins, self._classes = bins, classes
        self._cells = [Cells(histogram, event) for event in range(len(classes))]
        self.eces = np.array([np.abs(bins.gaps(event)).sum() for event in range(len(classes))])
        self._areas = np.full(len(classes), np.nan)
        for cells in self._cells:
            with suppress(Undefined):
                self._areas[cells.event] = Ranked.of(cells).auroc()

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per class in the model's order; NaN where its rows cannot define a number."""
        return pd.DataFrame(map(self._row, self._cells))

    def worst(self) -> dict[str, pd.DataFrame]:
        """Reliability tables of the classes whose ECE lies furthest above its noise floor."""
        order = np.argsort(self.table["ece_noise_floor"].to_numpy() - self.eces, kind="stable")
        return {
            str(self._classes[event]): reliability_table(self._bins.only(event), self._cells[event])
            for event in order[:_WORST].tolist()
        }

    def macro_auroc(self, source: RowSource | None) -> Estimate:
        """The mean over the classes that occur.

        One row counts in every class's area, so the interval needs a second pass over `source`.
        """
        defined = [cells for cells in self._cells if np.isfinite(self._areas[cells.event])]
        if not defined:
            raise Undefined(ONE_OUTCOME)
        area = float(np.nanmean(self._areas))
        if source is None:
            return Estimate(area)
        influence = np.zeros((len(self._cells), cell_count(COARSE), 2))
        for cells in defined:
            influence[cells.event, cells.occupied] = (
                auroc_influence(cells) * cells.total / len(defined)
            )
        totals = source.total(partial(_influence_totals, influence))
        return auroc_estimate(area, totals.error("auroc"), totals.critical)

    def _row(self, cells: Cells) -> dict[str, object]:
        bins = self._bins.only(cells.event)
        fits = dict.fromkeys(["slope", "intercept", "intercept_in_the_large"], math.nan)
        with suppress(Undefined):
            fits["intercept_in_the_large"] = fit_shift(cells).value
            line = fit_line(cells)
            fits |= {"slope": line.slope.value, "intercept": line.intercept.value}
        return {
            "class": self._classes[cells.event],
            "rows": bins.observed().sum(),
            "mean_predicted": bins.expected().sum() / cells.total,
            "observed_rate": bins.observed().sum() / cells.total,
            "ece": self.eces[cells.event],
            "ece_noise_floor": noise_floor(bins, cells),
            "auroc": self._areas[cells.event],
            **fits,
        }


def _influence_totals(influence: Array, predictions: Predictions) -> Totals:
    lookup = predictions.on_device(influence.ravel())

    def of_block(block: Predictions) -> Totals:
        forecasts = describe_rows(block).classwise
        assert forecasts is not None
        happened = class_outcomes(block.on_device(block.labels), len(influence))
        values = lookup[slot_of(forecasts, happened, COARSE)].sum(1)
        return Totals.of({"auroc": values}, block.device_weights(), block.clusters)

    return add_up(map(of_block, predictions.where(predictions.labels != UNLABELLED).blocks()))
