"""A guess at the order of a column's categories is put to the labels."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from calibmon.errors import CalibmonError, listing
from calibmon.inputs.batches import Chunk
from calibmon.inputs.columns import Column
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.sample import Sample
from calibmon.scoring.scorer import Scorer
from calibmon.serving.frames import as_categories
from calibmon.stats.arrays import Array

_ROWS = 2_000
_MOST_SWAPPED = 8
_STANDARD_ERRORS = 4.0


def check_category_order(scorer: Scorer, sample: Sample, spec: OutputSpec, column: Column) -> None:
    """Refuse the order if the model tells the classes apart far better in another."""
    if sample.labels is None:
        return
    labels = spec.encode(sample.labels)
    rows, known = np.flatnonzero(labels >= 0)[:_ROWS], column.categories or ()
    if not len(rows):
        return
    features, truth = sample.features.iloc[rows], np.eye(len(spec.score_spec.classes))[labels[rows]]
    codes = as_categories(features[column.name], known).codes

    def merit(scores: Array) -> Array:
        """Return each row's part of the correlation with the labels, which no shift changes."""
        given = spec.correction.probabilities(scores)
        given = (given - given.mean(0)) / given.std(0).clip(1e-9)
        return (given * (truth - truth.mean(0))).sum(1)

    before = merit(sample.scores[rows])
    for order in _other_orders(known):
        changed = features.copy()
        changed[column.name] = pd.Categorical.from_codes(np.append(order, -1)[codes], known)
        chunk = Chunk(changed, pd.DataFrame({"row": range(len(rows))}))
        gain = merit(scorer.score(chunk, hidden=False).scores) - before
        if gain.mean() > _STANDARD_ERRORS * gain.std() / len(rows) ** 0.5:
            raise CalibmonError(
                f"The model knows the categories of {column.name!r} only by position, and the "
                f"labels fit another order far better than {listing(known)}. Give the reference as "
                "a DataFrame or Parquet, with that column's categories as in training."
            )


def _other_orders(known: tuple[str, ...]) -> Iterator[Array]:
    """Yield each category's position if they were reversed, sorted as text, or two were swapped."""
    positions = np.arange(len(known))
    yield from (positions[::-1], np.argsort(np.argsort(known)))
    for pair in combinations(positions[:_MOST_SWAPPED], 2):
        swapped = positions.copy()
        swapped[list(pair)] = pair[::-1]
        yield swapped
