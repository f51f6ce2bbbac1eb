"""A sample of the reference -> the profile that scores novelty."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from calibmon.serving.novelty import Marginals, Profile, Space
from calibmon.serving.views import View
from calibmon.stats.arrays import Array

# Fewer held-out rows than a hundred cannot give a p-value of 0.01.
LEAST_ROWS = 200
_BANK_ROWS = 3_000
_NEIGHBOURS = 10
_ENCODED_CATEGORIES = 128
_RARE = 0.02


def fit_profile(
    view: View,
    logits: Array,
    numeric: list[Any],
    clusters: Array | None,
    seed: int,
) -> tuple[Profile, Array] | None:
    """The profile, and each row's p-value: NaN for the rows that it was built from."""
    build, held = _split(view, logits, clusters, seed)
    if min(len(build), len(held)) < LEAST_ROWS // 2:
        return None
    # Free text has no categories to compare; it is seen through the model's own features.
    distinct = view.texts.nunique()
    view = replace(view, texts=view.texts.loc[:, (distinct <= len(logits) / 2).to_numpy(bool)])
    built, predicted = view.take(build), logits[build].argmax(1)
    marginals = _marginals(built)
    encoded = marginals.encode(built.numbers, marginals.codes(built.texts))
    inputs = _space(encoded, predicted) if encoded.size else None
    hidden = None if built.hidden is None else _space(built.hidden, predicted)
    profile = Profile(numeric, view.texts.columns.tolist(), marginals, inputs, hidden, {})
    scores = profile.scores(view.take(held), logits[held])
    profile.held_out.update({name: np.sort(values) for name, values in scores.items()})
    combined = profile.combined(scores, own=True)
    profile.held_out["combined"] = np.sort(combined)
    p_values = np.full(len(logits), np.nan)
    p_values[held] = profile.p_values(combined, own=True)
    return profile, p_values


def _split(view: View, logits: Array, clusters: Array | None, seed: int) -> tuple[Array, Array]:
    """Whole clusters go to one side: a new patient has no twin in the bank either."""
    random = np.random.default_rng(seed)
    # Sorting first makes the split independent of the order of the rows.
    order = np.lexsort(
        [np.nan_to_num(view.numbers).sum(1), np.round(logits[:, -1] - logits[:, 0], 4)]
    )
    order = random.permutation(order)
    cut = min(len(order) * 3 // 5, max(len(order) - LEAST_ROWS // 2, 0), _BANK_ROWS)
    if clusters is not None:
        names, members = np.unique(clusters, return_inverse=True)
        ranks = random.permutation(len(names))[members]
        order = order[np.argsort(ranks[order], kind="stable")]
        cut = int(np.searchsorted(ranks[order], ranks[order][cut], side="right"))
    return order[:cut][:_BANK_ROWS], order[cut:]


def _marginals(view: View) -> Marginals:
    rows = len(view.numbers)
    numbers = pd.DataFrame(np.where(np.isfinite(view.numbers), view.numbers, np.nan))
    mean, spread, lowest, highest = (
        part.fillna(0).to_numpy(float)
        for part in (numbers.mean(), numbers.std(), numbers.min(), numbers.max())
    )
    varying = spread > 1e-12 * np.abs(mean)
    span = (highest - lowest)[varying]
    # Pixels share a unit, and one that is nearly always dark must not outweigh the rest.
    if len(span) >= 32 and span.max() <= 1.5 * np.median(span):
        spread = np.maximum(spread, np.median(spread[varying]))
    else:
        spread = np.where(varying, spread, np.maximum(np.abs(mean), 1))
    categories, surprises = [], []
    for _, column in view.texts.items():
        counts = column.astype(object).fillna("").astype(str).value_counts().sort_index()
        counts = counts.sort_values(ascending=False, kind="stable")
        # Good and Turing: as many rows bring a new category as brought one that was seen once.
        unseen = (counts == 1).sum() + 0.5
        as_rare = counts.groupby(counts).sum().cumsum()
        shares = (np.append(counts.map(as_rare), 0) + unseen) / rows
        surprise = np.where(shares < _RARE, -np.log(shares), 0)
        surprise[-1] = max(-np.log(shares[-1]), 0)
        categories.append(counts.index.tolist())
        surprises.append(surprise.tolist())
    missing_share = (np.isnan(view.numbers).sum(0) + 0.5) / (rows + 1)
    encoded = [min(len(known), _ENCODED_CATEGORIES) for known in categories]
    return Marginals(
        mean, spread, lowest, highest, -np.log(missing_share), categories, surprises, encoded
    )


def _space(values: Array, predicted: Array) -> Space:
    rows, width = values.shape
    frame = pd.DataFrame(values)
    # A class with a handful of rows would be its own mean, and show no spread.
    groups = np.where(np.bincount(predicted)[predicted] >= 10, predicted, -1)
    within = values - frame.groupby(groups).transform("mean").to_numpy()
    variances, axes = np.linalg.eigh(within.T @ within / rows)
    # Few rows for many columns find directions that only seem to have no variance.
    ridge = np.clip(0.3 * width / rows, 1e-3, 0.5) * (
        max(variances.mean(), 0.01 * values.var(0).mean()) or 1
    )
    whitening = (axes / np.sqrt(np.maximum(variances, 0) + ridge)).astype(np.float32)
    empty = np.empty(0, np.float32)
    space = Space(values.mean(0), whitening, empty, empty)
    bank = np.unique(space.place(values), axis=0)
    lengths = (bank**2).sum(1)
    squared = np.maximum(lengths[:, None] + lengths - 2 * bank @ bank.T, 0)
    count = min(_NEIGHBOURS, len(bank) - 1)
    spacing = np.sqrt(np.partition(squared, count, axis=1)[:, : count + 1]).sum(1) / max(count, 1)
    return replace(space, bank=bank, spacing=spacing + 0.1 * np.median(spacing) + 1e-3)
