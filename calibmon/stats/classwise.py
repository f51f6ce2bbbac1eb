"""Each class of a multiclass model against the rest."""

import math
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd

from calibmon.errors import Undefined
from calibmon.stats.bins import Bins
from calibmon.stats.cells import Cells
from calibmon.stats.class_ranking import ClassRanking
from calibmon.stats.classes import Label
from calibmon.stats.ece import noise_floor, reliability_table
from calibmon.stats.estimate import Estimate
from calibmon.stats.histogram import Histogram
from calibmon.stats.logistic import fit_line, fit_shift
from calibmon.stats.predictions import RowSource

_WORST = 6


class Classwise:
    """The fits per class are worked out only when their table is asked for."""

    def __init__(self, histogram: Histogram, bins: Bins, classes: tuple[Label, ...]) -> None:
        self._histogram, self._bins, self._classes = histogram, bins, classes
        weights, expected = bins.sums
        gaps = weights[:, :, 1] - expected[:, :, 0] - expected[:, :, 1]
        self.eces = np.abs(gaps).sum(1) / weights.sum((1, 2))
        self._ranking = ClassRanking(histogram)

    @cached_property
    def _cells(self) -> list[Cells]:
        return [Cells(self._histogram, event) for event in range(len(self._classes))]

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

    def macro_areas(self, source: RowSource | None) -> dict[str, Estimate]:
        return self._ranking.macro_areas(source)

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
            "auroc": self._ranking.areas[cells.event],
            "average_precision": self._ranking.precisions[cells.event],
            **fits,
        }
