"""Classifiers that give only a chosen label and their confidence in it.

The confidence is then the one score of a model with two classes: the label is wrong, or right.
"""

import numpy as np
import pandas as pd
import torch

from calibmon.errors import CalibmonError, listing
from calibmon.stats.arrays import Array
from calibmon.stats.classes import MISSING_SPELLINGS, UNLABELLED, factorize, spelling_key

OUTCOMES = ("top label wrong", "top label right")
ONLY_THE_TOP_LABEL = "only the chosen label's confidence is known"

# Without a list of the classes, "none" is more likely to be one than to mark a gap.
_GAPS = MISSING_SPELLINGS - {"none"}
_LEAST_REPEATS = 5


def _keys(labels: pd.Series | Array) -> Array:
    codes, distinct = factorize(labels)
    return np.array([*map(spelling_key, distinct), ""], dtype=object)[codes]


def label_codes(labels: pd.Series) -> Array:
    """Number the labels so that those of one meaning are equal, and mark the missing ones."""
    keys = _keys(labels)
    return np.where(pd.Series(keys).isin(_GAPS), UNLABELLED, pd.factorize(keys)[0])


def outcomes_of(labels: pd.Series | Array, predicted: pd.Series | Array) -> Array:
    """Return 1 where the chosen label is right, 0 where it is wrong or absent, or `UNLABELLED`."""
    keys = _keys(labels)
    # A label that came with rows which were known already is stored as its outcome.
    is_right = (keys == _keys(predicted)) | (keys == OUTCOMES[1])
    return np.where(pd.Series(keys).isin(_GAPS), UNLABELLED, is_right)


def check_same_classes(labels: pd.Series | Array, predicted: pd.Series | Array) -> None:
    """Refuse labels and answers that call the classes by other names, as 0 and `ham` do."""
    keys = pd.Series(_keys(labels))
    has_label = ~keys.isin(_GAPS).to_numpy()
    given, chosen = set(keys[has_label]), set(_keys(predicted)[has_label])
    # Free text may never be right, but it does not repeat itself either.
    if (
        given
        and given.isdisjoint(chosen)
        and has_label.sum() >= _LEAST_REPEATS * len(given | chosen)
    ):
        raise CalibmonError(
            f"The labels are {listing(sorted(given))}, but the chosen labels are "
            f"{listing(sorted(chosen))}. Spell the classes alike in both."
        )


def check_confidence(scores: torch.Tensor) -> None:
    if scores.shape[1] > 1:
        raise CalibmonError(
            f"There are {scores.shape[1]} confidences a row. Give one, that in the chosen label."
        )
    if bool(scores.min() < 0) and bool(scores.max() <= 0):
        raise CalibmonError(
            "The confidences are not above 0, so they look like log-probabilities. Give their "
            "exponentials."
        )
