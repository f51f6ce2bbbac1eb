"""The smooth calibration curve: a logistic fit on a restricted cubic spline of the log-odds."""

import numpy as np
import pandas as pd
from scipy.special import expit

from calibmon.errors import Undefined
from calibmon.stats.cells import Cells
from calibmon.stats.logistic import maximise_likelihood, standard_errors

_LEAST_OF_EACH_OUTCOME = 25


def smooth_curve(cells: Cells) -> pd.DataFrame | None:
    """Observed against predicted probability with a pointwise band, given enough rows."""
    features = cells.spline_basis(cells.nodes[0])
    if (
        not features.size
        or cells.by_outcome.sum(0).min() < _LEAST_OF_EACH_OUTCOME * cells.typical_weight
    ):
        return None
    try:
        coefficients = maximise_likelihood(cells, features)
    except Undefined:
        return None
    # Even steps serve the log-odds axis and quantiles the probability axis.
    by_share = cells.quantiles(np.linspace(0.005, 0.995, 40))
    even = np.linspace(by_share[0], by_share[-1], 60)
    grid = np.union1d(
        np.union1d(by_share, even), np.clip(np.linspace(-5, 5, 41), even[0], even[-1])
    )
    at_grid = cells.spline_basis(grid)
    fitted = at_grid @ coefficients
    margin = cells.critical * standard_errors(cells, features, features @ coefficients, at_grid)
    columns = {
        "predicted": grid,
        "observed": fitted,
        "low": fitted - margin,
        "high": fitted + margin,
    }
    return pd.DataFrame({name: expit(values) for name, values in columns.items()})
