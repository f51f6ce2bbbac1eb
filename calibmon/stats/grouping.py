"""The groups into which slices divide the rows."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from calibmon.errors import CalibmonError
from calibmon.limits import MAX_SLICE_GROUPS
from calibmon.stats.arrays import Array
from calibmon.stats.options import Options
from calibmon.stats.predictions import Predictions
from calibmon.stats.summary import Summary, summarise

Group = tuple[str, str]  # a slice's column and one of its values
WHOLE: Group = ("", "")
MISSING_GROUP = "(missing)"


def as_groups(values: Any) -> pd.Categorical:
    series = pd.Series(values)
    return pd.Categorical(series.astype(str).where(series.notna(), MISSING_GROUP))


def groups(predictions: Predictions) -> Iterator[tuple[Group, Array]]:
    """Every group that occurs, with its rows."""
    for column, values in predictions.slices.items():
        members = pd.Series(values.codes).groupby(values.codes).indices
        if len(members) > MAX_SLICE_GROUPS:
            raise CalibmonError(
                f"The slice {column!r} has {len(members):,} distinct values; the limit is "
                f"{MAX_SLICE_GROUPS:,}. Slice on a column of categories, or band this one first."
            )
        for code, rows in members.items():
            yield (column, str(values.categories[code])), rows


def summarise_groups(options: Options, predictions: Predictions) -> dict[Group, Summary]:
    parts = {group: summarise(predictions.take(at), options) for group, at in groups(predictions)}
    return {WHOLE: summarise(predictions, options)} | parts
