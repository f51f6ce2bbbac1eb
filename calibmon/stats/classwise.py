"""Each class of a multiclass model against the rest."""

import math
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from calibmon.errors import Undefined
from calibmon.stats.arrays import Array
from calibmon.stats.bins import Bins
from calibmon.stats.cells import Cells
from calibmon.stats.classes import UNLABELLED, Label
from calibmon.stats.ece import noise_floor
from calibmon.stats.estimate import Estimate
from calibmon.stats.histogram import COARSE, Histogram, cell_count, slot_of
from calibmon.stats.logistic import ONE_OUTCOME, fit_line, fit_shift
from calibmon.stats.predictions import Predictions, RowSource, add_up
from calibmon.stats.ranking import Ranked, auroc_estimate, auroc_influence
from calibmon.stats.rows import describe_rows
from calibmon.stats.summary import class_outcomes
from calibmon.stats.totals import Totals


def class_table(histogram: Histogram, bins: Bins, classes: tuple[Label, ...]) -> pd.DataFrame:
    """A row per class in the model's order; NaN where the class's rows cannot define a number."""
    rows = []
    for event, name in enumerate(classes):
        cells = Cells(histogram, event)
        row = dict.fromkeys(["slope", "intercept", "intercept_in_the_large", "auroc"], math.nan)
        with suppress(Undefined):
            row["auroc"] = Ranked.of(cells).auroc()
            row["intercept_in_the_large"] = fit_shift(cells).value
            line = fit_line(cells)
            row |= {"slope": line.slope.value, "intercept": line.intercept.value}
        counts = {
            "class": name,
            "rows": bins.observed(event).sum(),
            "mean_predicted": bins.expected(event).sum() / cells.total,
            "observed_rate": bins.observed(event).sum() / cells.total,
            "ece": np.abs(bins.gaps(event)).sum(),
            "ece_noise_floor": noise_floor(bins.only(event), cells),
        }
        rows.append(counts | row)
    return pd.DataFrame(rows)


def macro_auroc(table: pd.DataFrame, histogram: Histogram, source: RowSource | None) -> Estimate:
    """The mean over the classes that occur.

    One row counts in every class's area, so the interval needs a second pass over `source`.
    """
    defined = np.flatnonzero(table["auroc"].notna())
    if not len(defined):
        raise Undefined(ONE_OUTCOME)
    area = float(table["auroc"].mean())
    if source is None:
        return Estimate(area)
    influence = np.zeros((histogram.events, cell_count(COARSE), 2))
    for event in defined:
        cells = Cells(histogram, int(event))
        influence[event, cells.occupied] = auroc_influence(cells) * cells.total / len(defined)
    totals = source.total(partial(_influence_totals, influence))
    return auroc_estimate(area, totals.error("auroc"), totals.critical)


def _influence_totals(influence: Array, predictions: Predictions) -> Totals:
    lookup = predictions.on_device(influence.ravel())

    def of_block(block: Predictions) -> Totals:
        forecasts = describe_rows(block).classwise
        assert forecasts is not None
        happened = class_outcomes(block.on_device(block.labels), len(influence))
        values = lookup[slot_of(forecasts, happened, COARSE)].sum(1)
        return Totals.of({"auroc": values}, block.on_device(block.weight_array()), block.clusters)

    return add_up(map(of_block, predictions.where(predictions.labels != UNLABELLED).blocks()))
