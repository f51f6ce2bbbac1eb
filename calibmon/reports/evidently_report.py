"""Evidently's drift report for the columns that moved most. It shows; it never decides."""

import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator
from pandas.api import types

from calibmon.serving.views import holds_tensors

EVIDENTLY_PAGE = "evidently.html"
_PREFACE = (
    '<p style="font: 14px system-ui; margin: 12px">These are the inputs that moved most, and the '
    "model's confidence. Evidently's tests of them decide no alarm: for that, see report.html.</p>"
)
_COLUMNS = 5
_ROWS = 2_000
_CATEGORIES = 30
_MISSING = "(missing)"
_ROUND = MaxNLocator(8, steps=[1, 2, 5, 10])
_LEAST_SHOWN = 5  # a rarer value might be somebody's name
# Evidently writes names and values into its page as they are; these look alike and are inert.
_INERT = str.maketrans("<>&\"'`\\[]", "\u2039\u203a\uff06\u201d\u2019\u2018\uff3c\uff3b\uff3d")


def evidently_page(current: pd.DataFrame, reference: pd.DataFrame) -> bytes:
    """Return the page for the columns that moved most, and for the last whatever it did."""
    pairs: dict[str, list[pd.Series]] = {}
    for name in current.columns.intersection(reference.columns, sort=False):
        if not holds_tensors(current[name]) and not holds_tensors(reference[name]):
            pairs[str(name)] = _as_categories(_thinned(current[name]), _thinned(reference[name]))
    *inputs, last = pairs
    moved = [*sorted(inputs, key=lambda name: -_distance(*pairs[name]))[:_COLUMNS], last]
    # Each column is sorted by itself, so that nothing on the page can follow the order of the rows.
    frames = [
        pd.DataFrame(
            {name.translate(_INERT): np.sort(pairs[name][side]) for name in moved}, dtype=object
        )
        for side in (0, 1)
    ]
    with warnings.catch_warnings(action="ignore"):  # even importing it warns
        from evidently import DataDefinition, Dataset, Report
        from evidently.metrics import ValueDrift

        definition = DataDefinition(categorical_columns=list(frames[0].columns))
        datasets = [Dataset.from_pandas(frame, data_definition=definition) for frame in frames]
        # The preset's headline would count these few columns as if they were all.
        report = Report([ValueDrift(column=name) for name in frames[0].columns])
        page = report.run(*datasets).get_html_str(as_iframe=False)
    return page.replace("<body>", f"<body>{_PREFACE}", 1).encode()


def _thinned(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: -(-len(cells) // _ROWS)].reset_index(drop=True)


def _as_categories(*sides: pd.Series) -> list[pd.Series]:
    """Turn numbers into ranges, since Evidently would write each one into its page."""
    if all(types.is_numeric_dtype(side) and not types.is_bool_dtype(side) for side in sides):
        return _as_ranges([side.astype(float) for side in sides])
    texts = [side.astype(object).fillna(_MISSING).astype(str).str[:80] for side in sides]
    counts = pd.concat(texts).value_counts().head(_CATEGORIES)
    shown = counts.index[counts >= _LEAST_SHOWN]
    return [side.where(side.isin(shown), "(other)").str.translate(_INERT) for side in texts]


def _as_ranges(sides: list[pd.Series]) -> list[pd.Series]:
    """Cut at round numbers that span the bulk of each side, so that neither ends in one range."""
    finite = [side[np.isfinite(side)] for side in sides]
    ends = [own.quantile([0.02, 0.98]) for own in finite if len(own) >= _LEAST_SHOWN]
    edges = np.unique([0.0] if not ends else np.concatenate([_ROUND.tick_values(*e) for e in ends]))
    names = [
        f"under {edges[0]:.6g}",
        *(f"{low:.6g} to {high:.6g}" for low, high in pairwise(edges)),
    ]
    names.append(f"{edges[-1]:.6g} or more")
    numbered = np.array([f"{number:02d}: {name}" for number, name in enumerate(names, start=1)])
    return [
        pd.Series(numbered[np.searchsorted(edges, side, "right")]).mask(side.isna(), _MISSING)
        for side in sides
    ]


def _distance(current: pd.Series, reference: pd.Series) -> float:
    """Return the share of rows that would have to change category for the two to agree."""
    shares = [side.value_counts(normalize=True) for side in (current, reference)]
    return float(shares[0].sub(shares[1], fill_value=0).abs().sum() / 2)
