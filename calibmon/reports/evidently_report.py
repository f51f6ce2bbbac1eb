"""Evidently's drift report for the columns that moved most. It shows; it never decides."""

import warnings

import numpy as np
import pandas as pd
from pandas.api import types

from calibmon.serving.views import holds_tensors

EVIDENTLY_PAGE = "evidently.html"
_COLUMNS = 5
_ROWS = 2_000
_CATEGORIES = 30
_LEAST_SHOWN = 5  # a rarer value might be somebody's name
# Evidently writes names and values into its page as they are; these look alike and are inert.
_INERT = str.maketrans("<>&\"'`\\[]", "\u2039\u203a\uff06\u201d\u2019\u2018\uff3c\uff3b\uff3d")


def evidently_page(current: pd.DataFrame, reference: pd.DataFrame) -> bytes:
    """Return the page for the columns that moved most, and for the last whatever it did."""
    pairs: dict[str, list[pd.Series]] = {}
    for name in current.columns.intersection(reference.columns, sort=False):
        if not holds_tensors(current[name]) and not holds_tensors(reference[name]):
            pairs |= _comparable(str(name), _thinned(current[name]), _thinned(reference[name]))
    *inputs, last = pairs
    moved = [*sorted(inputs, key=lambda name: -_distance(*pairs[name]))[:_COLUMNS], last]
    frames = [
        pd.DataFrame({name.translate(_INERT): pairs[name][side] for name in moved})
        for side in (0, 1)
    ]
    numbers = frames[0].select_dtypes("number").columns
    with warnings.catch_warnings(action="ignore"):  # even importing it warns
        from evidently import DataDefinition, Dataset, Report
        from evidently.presets import DataDriftPreset

        definition = DataDefinition(
            numerical_columns=list(numbers),
            categorical_columns=list(frames[0].columns.difference(numbers)),
        )
        datasets = [Dataset.from_pandas(frame, data_definition=definition) for frame in frames]
        return Report([DataDriftPreset()]).run(*datasets).get_html_str(as_iframe=False).encode()


def _thinned(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: -(-len(cells) // _ROWS)].reset_index(drop=True)


def _comparable(name: str, *sides: pd.Series) -> dict[str, list[pd.Series]]:
    """Evidently raises on an empty column and ignores gaps, so gaps get a column of their own."""
    if all(types.is_numeric_dtype(side) for side in sides):
        numbers = [side.astype(float).replace([np.inf, -np.inf], np.nan) for side in sides]
        pairs = {}
        if any(side.hasnans for side in numbers):
            pairs[f"{name} (missing)"] = [
                side.isna().astype(str).astype(object) for side in numbers
            ]
        return pairs | ({name: numbers} if all(side.count() for side in numbers) else {})
    texts = [side.astype(object).fillna("(missing)").astype(str).str[:80] for side in sides]
    counts = pd.concat(texts).value_counts().head(_CATEGORIES)
    shown = counts.index[counts >= _LEAST_SHOWN]
    return {
        name: [
            side.where(side.isin(shown), "(other)").str.translate(_INERT).astype(object)
            for side in texts
        ]
    }


def _distance(current: pd.Series, reference: pd.Series) -> float:
    """The largest difference in share: below any value for numbers, of any category for text."""
    shares = [side.value_counts(normalize=True) for side in (current, reference)]
    gaps = shares[0].sub(shares[1], fill_value=0).sort_index()
    return float((gaps.cumsum() if types.is_numeric_dtype(current) else gaps).abs().max())
