"""Checks on scores, weights and clusters, made once before any statistic sees them."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from calibmon.errors import CalibmonError
from calibmon.limits import MAX_CLASSES
from calibmon.stats.arrays import Array, device_for_sums
from calibmon.stats.classes import CONFIDENCE_CURE, MULTI_LABEL, Locate, by_position
from calibmon.stats.predictions import Output, block_slices

# Scores that are all 0 or 1 leave no gap to halve.
_EPSILON_WITHOUT_GAP = 0.005
# Fewer rows may look like scores of another kind by chance.
TELLING_ROWS = 20


def as_score_matrix(scores: torch.Tensor) -> torch.Tensor:
    """Scores as rows x columns, on a device that can sum in float64."""
    if scores.ndim == 0 or len(scores) == 0 or scores.numel() == 0:
        raise CalibmonError("There are no rows to measure. Give at least one row of scores.")
    if sum(size > 1 for size in scores.shape[1:]) > 1:
        raise CalibmonError(
            f"The scores have shape {tuple(scores.shape)}. Give one row per case, with one "
            "column per class or a single column for the positive class."
        )
    scores = scores.detach().reshape(len(scores), -1)
    if scores.shape[1] > MAX_CLASSES:
        raise CalibmonError(
            f"The scores have {scores.shape[1]:,} columns; the limit is {MAX_CLASSES:,} classes. "
            "Check that rows are cases and columns are classes."
        )
    scores = scores.to(device_for_sums(scores.device))
    return scores if scores.is_floating_point() else scores.double()


def check_scores(scores: torch.Tensor, output: Output, locate: Locate = by_position) -> None:
    low, high = map(float, torch.aminmax(scores))
    if not np.isfinite([low, high]).all():
        row, value = _first(scores, ~scores.isfinite())
        raise CalibmonError(
            f"The score in {locate(row)} is {'missing (NaN)' if np.isnan(value) else 'infinite'}. "
            "Every row needs finite scores: mend or remove such rows."
        )
    if output == "logits":
        return
    if low < 0 or high > 1:
        row, value = _first(scores, (scores < 0) | (scores > 1))
        cure = (
            "They look like percentages: divide them by 100."
            if low >= 0 and 2 < high <= 100
            else "If they are logits, pass them as `logits` or set `output` to 'logits'."
        )
        raise CalibmonError(
            f"The score {value:.9g} in {locate(row)} is not a probability between 0 and 1. {cure}"
        )
    row_off = first_row_not_summing_to_one(scores)
    if row_off is not None:
        raise CalibmonError(
            f"The probabilities in {locate(row_off)} sum to {float(scores[row_off].sum()):.4g}, "
            "not 1. Give one column for every class; if the scores are logits, pass them as "
            f"`logits` or set `output` to 'logits'. Note that {MULTI_LABEL}"
        )


def check_not_probabilities(rows: int, columns: int, are_shares: bool) -> None:
    """Refuse probabilities that were given as logits. `are_shares` is what `sum_to_one` says."""
    if are_shares and columns > 1 and rows >= TELLING_ROWS:
        raise CalibmonError(
            "The logits lie between 0 and 1 and every row sums to 1, so they are probabilities. "
            "Pass them as `probabilities`, or set `output` to 'probabilities'."
        )


def sum_to_one(scores: torch.Tensor) -> bool:
    # The first rows nearly always settle this, which spares a pass over the rest.
    return all(
        bool(own.min() >= 0) and bool(own.max() <= 1) and first_row_not_summing_to_one(own) is None
        for own in (scores[:TELLING_ROWS], scores)
    )


def check_not_confidence(names: Sequence[Any], rows: int, scores: Array, labels: Array) -> None:
    """Refuse a lone score that is never below one half, if its name or the labels give it away.

    The confidence in the chosen one of two labels is no higher for one class than for the other.
    """
    is_named = any(re.search("conf|certain", str(name), re.IGNORECASE) for name in names)
    is_judged = len(labels) >= 5 * TELLING_ROWS and scores.std() > 0 and labels.std() > 0
    rises = is_judged and np.corrcoef(scores, labels)[0, 1] * len(labels) ** 0.5 > 3
    is_too_high = is_judged and scores.mean() - labels.mean() > 0.15 and scores.max() > 0.9
    if rows >= TELLING_ROWS and (is_named or is_too_high) and not rises:
        raise CalibmonError(
            "No score is below one half, so they look like the confidence in a chosen label, and "
            f"not like one class's probability. {CONFIDENCE_CURE} If they are the positive "
            "class's probability, set `output` to 'probabilities'."
        )


def first_row_not_summing_to_one(scores: torch.Tensor) -> int | None:
    columns = scores.shape[1]
    if columns == 1:
        return None
    # Rounding to two decimals moves each column by up to 0.005.
    tolerance = min(0.005 * columns, 0.1) + 1e-3
    for rows in block_slices(scores):
        off = (scores[rows].sum(1, dtype=torch.float64) - 1).abs() > tolerance
        if off.any():
            return int(rows.start + off.nonzero()[0])
    return None


def _first(scores: torch.Tensor, bad: torch.Tensor) -> tuple[int, float]:
    row = int(bad.any(1).nonzero()[0])
    return row, float(scores[row][bad[row]][0])


def smallest_gap(probabilities: torch.Tensor) -> float:
    """The least distance from 0 or 1 among the values that are neither; 1 if all are."""
    smallest = 1.0
    for rows in block_slices(probabilities):
        block = probabilities[rows].double()
        gaps = torch.minimum(block, 1 - block)
        smallest = min(smallest, float(gaps.masked_fill_(gaps == 0, 1).min()))
    return smallest


def epsilon_for(gap: float, output: Output) -> float:
    """Half the smallest gap. A tiny epsilon would let a few wrong rows at 0 or 1 decide a fit."""
    if output == "logits":
        return 0.0
    return max(gap / 2, sys.float_info.min) if gap < 1 else _EPSILON_WITHOUT_GAP


def check_weights(weights: Array, locate: Locate = by_position) -> Array:
    bad = ~np.isfinite(weights) | (weights < 0)
    if bad.any():
        row = int(np.argmax(bad))
        raise CalibmonError(
            f"The weight in {locate(row)} is {weights[row]}. Give every row a finite weight "
            "of 0 or more."
        )
    return weights


def cluster_keys(clusters: Any, locate: Locate = by_position) -> Array:
    """A key per row that depends on the cluster's name alone, so that summaries can be added."""
    codes, names = pd.factorize(clusters)
    if (codes < 0).any():
        raise CalibmonError(
            f"The cluster in {locate(int(np.argmax(codes < 0)))} is missing. Give every row "
            "one; a row that stands alone can have its own id as its cluster."
        )
    return pd.util.hash_array(np.array([str(name) for name in names], dtype=object))[codes]
