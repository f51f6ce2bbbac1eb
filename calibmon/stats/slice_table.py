"""The same metrics for each group of rows."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from calibmon.stats.arrays import Array
from calibmon.stats.grouping import Group
from calibmon.stats.metrics import Metrics
from calibmon.stats.options import Options
from calibmon.stats.report import flatten


def slice_table(groups: Iterable[tuple[Group, Metrics]], options: Options) -> pd.DataFrame:
    """Return a row per group, worst first.

    Among many groups some look bad by chance, so verdicts rest on Holm-adjusted p-values, and
    the order on the least ECE that each group's interval admits.
    """
    rows, verdicts = [], []
    for (column, value), metrics in groups:
        rows.append({"slice": column, "value": value} | flatten(metrics.estimates, options))
        verdicts.append(metrics.diagnoser)
    table = pd.DataFrame(rows)
    if "calibration_p_value" not in table:
        # Without labels, a group is the worse the more of its rows are surely strange.
        strange = table.get("ood_share_low", table.get("ood_share", 0))
        order = pd.DataFrame({"strange": strange, "doubt": -table["mean_confidence"]})
        order = order.sort_values(["strange", "doubt"], ascending=False)
        return table.loc[order.index].reset_index(drop=True)
    adjusted = holm(table["calibration_p_value"].to_numpy())
    found = [judge(p) if judge else None for judge, p in zip(verdicts, adjusted, strict=True)]
    table.insert(2, "verdict", [each.verdict if each else "no labels" for each in found])
    table.insert(3, "adjusted_p_value", adjusted)
    order = pd.DataFrame(
        {
            "fault": [bool(each and each.is_fault) for each in found],
            "least": table.get("ece_low", 0),
            "excess": table["ece"] - table["ece_noise_floor"],
        }
    ).sort_values(["fault", "least", "excess"], ascending=False)
    return table.loc[order.index].reset_index(drop=True)


def holm(p_values: Array) -> Array:
    """P-values that hold the chance of any false finding; NaN marks a group without a test."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
