"""How far a model's probabilities move when an input goes from one bin to another.

A distance is half the sum of the classes' absolute changes, so with two classes it is the change
in the predicted risk. It is the mean over rows of the reference.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from calibmon.causes.aspects import OUTER_BINS, Aspect
from calibmon.errors import CalibmonError
from calibmon.stats.arrays import Array

Predict = Callable[[pd.DataFrame], Array]  # a probability for each row and class
_Probe = tuple[int, int, Any]  # an aspect, one of its bins, and a value in that bin

_PROBE_ROWS, _PROBE_VALUES = 30_000, 2**22
_BASE_ROWS = (16, 128)
_FITTED_CLASSES = 32
_SWEEPS = 4
_UNSEEN = "calibmon's unseen category"


def influences(
    aspects: Sequence[Aspect],
    bins: Sequence[Array],
    sample: pd.DataFrame,
    probabilities: Array,
    predict: Predict | None,
) -> list[Array]:
    """Return a matrix of distances between bins for each aspect, whose rows' bins are given.

    The model itself is asked where that is cheap. Otherwise an additive fit to its scores is.
    """
    budget = min(_PROBE_ROWS, _PROBE_VALUES // (len(aspects) + probabilities.shape[1]))
    base_rows = min(budget // sum(each.bins for each in aspects), _BASE_ROWS[1])
    is_table = all(each.is_whole_column or each.measure == "presence" for each in aspects)
    is_table &= any(each.is_whole_column for each in aspects)
    answers: list[dict[int, Array]] = []
    if predict is not None and is_table and base_rows >= _BASE_ROWS[0]:
        base = np.linspace(0, len(sample) - 1, base_rows).astype(int)
        with suppress(CalibmonError):
            answers = _probed(aspects, bins, sample, base, predict)
    if not (answers and all(answers)):
        answers = _fitted(aspects, bins, probabilities)
    return [_distances(*each) for each in zip(aspects, bins, answers, strict=True)]


def _probed(
    aspects: Sequence[Aspect],
    bins: Sequence[Array],
    sample: pd.DataFrame,
    base: Array,
    predict: Predict,
) -> list[dict[int, Array]]:
    """Score the base rows with one column at a time set to a value of each of its bins."""
    answers: list[dict[int, Array]] = [{} for _ in aspects]
    usual: list[_Probe] = []
    unusual: dict[str, list[_Probe]] = {}
    for at, aspect in enumerate(aspects):
        cells = sample[aspect.column]
        for own in np.unique(bins[at]):
            members = cells[bins[at] == own]
            if own < aspect.bins - 1 and aspect.is_whole_column:
                members = members.sort_values()
            usual.append((at, int(own), members.iloc[len(members) // 2]))
        for sort, own, value in _unusual_values(aspect):
            if own not in bins[at]:
                unusual.setdefault(sort, []).append((at, own, value))

    def ask(probes: list[_Probe]) -> None:
        frame = sample.iloc[np.tile(base, len(probes))].reset_index(drop=True)
        owners = np.repeat([at for at, _, _ in probes], len(base))
        values = pd.Series([value for _, _, value in probes], dtype=object).repeat(len(base))
        for at in np.unique(owners):
            name = aspects[at].column
            frame[name] = _with_values(frame[name], owners == at, values.to_numpy())
        scored = predict(frame).reshape(len(probes), len(base), -1)
        for (at, own, _), answer in zip(probes, scored, strict=True):
            if np.isfinite(answer).all():
                answers[at][own] = answer

    ask(usual)
    for probes in unusual.values():
        with suppress(CalibmonError):  # A model may refuse gaps, or values that it has not seen.
            ask(probes)
    return answers


def _unusual_values(aspect: Aspect) -> list[tuple[str, int, Any]]:
    """Return the sort, the bin and a value of what the reference may lack."""
    if not aspect.is_whole_column:
        return []
    last = aspect.bins - 1
    if aspect.is_category:
        return [("no category", last, np.nan), ("unseen", last - 1, _UNSEEN)]
    far_low, low, high, far_high = (aspect.edges[at] for at in (0, 1, -2, -1))
    span = low - far_low
    return [
        ("no number", last, np.nan),
        ("below", 0, far_low - 4 * span),
        ("below", 1, low - span / 2),
        ("above", last - 2, high + span / 2),
        ("above", last - 1, far_high + 4 * span),
    ]


def _with_values(cells: pd.Series, rows: Array, values: Array) -> pd.Series:
    """Set some rows, and keep the column's type as a reader of such a file would."""
    changed = pd.Series(np.where(rows, values, cells.to_numpy(object)), dtype=object)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return changed.where(changed.isin(cells.cat.categories)).astype(cells.dtype)
    if cells.dtype.kind in "iub":
        if changed.hasnans:
            return changed.astype(float)
        limits = np.iinfo(cells.dtype.type) if cells.dtype.kind != "b" else None
        low, high = (max(limits.min, -(2**62)), min(limits.max, 2**62)) if limits else (0, 1)
        changed = changed.astype(float).round().clip(low, high)
    return changed.astype(cells.dtype)


def _fitted(
    aspects: Sequence[Aspect], bins: Sequence[Array], probabilities: Array
) -> list[dict[int, Array]]:
    """Fit a term for each bin by backfitting, to the classes whose probabilities vary most."""
    chosen = np.argsort(-probabilities.var(0))[:_FITTED_CLASSES]
    residuals = (probabilities - probabilities.mean(0))[:, chosen]
    terms = [np.zeros((aspect.bins, len(chosen))) for aspect in aspects]
    for _ in range(_SWEEPS):
        for own, term in zip(bins, terms, strict=True):
            members = np.eye(len(term))[own]
            step = members.T @ residuals / np.maximum(members.sum(0), 1)[:, None]
            term += step
            residuals = residuals - step[own]
    return [
        {int(each): term[None, each] for each in np.unique(own)}
        for own, term in zip(bins, terms, strict=True)
    ]


def _distances(aspect: Aspect, bins: Array, answers: dict[int, Array]) -> Array:
    """Fill in the bins that have no answer, and measure each against each."""
    shares = np.bincount(bins, minlength=aspect.bins)[list(answers)] + 1e-9
    average = np.average(list(answers.values()), axis=0, weights=shares)
    filled = np.array([answers.get(own, average) for own in range(aspect.bins)])
    if not aspect.is_category:
        # Beyond the range, a model is taken to answer as it does at its end.
        for outer in range(OUTER_BINS - 1, -1, -1):
            for own, inward in ((outer, 1), (aspect.bins - 2 - outer, -1)):
                filled[own] = answers.get(own, filled[own + inward])
    return np.array([np.abs(filled - each).sum(2).mean(1) / 2 for each in filled])
