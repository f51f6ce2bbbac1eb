"""Stored records and labels that came later -> new records."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from calibmon.inputs.table import TEXT
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.records import (
    labels_in,
    minutes_in,
    read_tables,
    scores_in,
    with_column,
    write_tables,
)
from calibmon.stats.arrays import Array
from calibmon.stats.classes import UNLABELLED

_BANDS = 5


@dataclass
class Relabelling:
    """Counts what new labels did to one batch."""

    changes: int = 0
    corrected: int = 0
    assumed: int = 0
    earlier: Counter[int] = field(default_factory=Counter)  # the classes that had been given
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)  # and what replaced them
    bands: Array = field(default_factory=lambda: np.zeros((2, _BANDS)))  # rows, and labelled rows


@dataclass(frozen=True)
class NewLabels:
    """Holds labels for some of a batch's rows, and says what else to do with its gaps."""

    by_row: pd.Series  # indexed by the rows' places in the records
    fill_only: bool  # a label that was given before stays
    negative_until: int | None = None  # rows up to this time that have no label are negative

    def apply(self, records: Path, target: Path, spec: OutputSpec, watched: int) -> Relabelling:
        counts = Relabelling()
        write_tables(target, self._relabelled(read_tables(records), spec, watched, counts))
        return counts

    def _relabelled(
        self, tables: Iterable[pa.Table], spec: OutputSpec, watched: int, counts: Relabelling
    ) -> Iterator[pa.Table]:
        done, classes, positive = 0, spec.score_spec.classes, spec.score_spec.positive
        for table in tables:
            given = self.by_row.reindex(range(done, done := done + len(table))).astype(TEXT)
            old, was_assumed = labels_in(table, spec), assumed_in(table)
            was_given = (old != UNLABELLED) & ~was_assumed
            taken = given.notna().to_numpy() & ~(was_given & self.fill_only)
            text = table["label"].to_pandas().astype(TEXT).mask(taken, given.array)
            assumed = (old == UNLABELLED) & ~taken & self._is_due(table, watched)
            if assumed.any():
                text = text.mask(assumed, str(classes[1 - (positive or 0)]))
            table = with_column(table, "label", text)
            table = with_column(table, "assumed", assumed | (was_assumed & ~taken))
            new, again = labels_in(table, spec), taken & was_given
            counts.changes += int(((new != old) | (was_assumed & taken)).sum())
            counts.corrected += int(((old != UNLABELLED) & (new != old)).sum())
            counts.assumed += int(assumed.sum())
            counts.earlier.update(old[was_given].tolist())
            counts.pairs.update(zip(old[again].tolist(), new[again].tolist(), strict=True))
            band = _bands(table, spec)
            counts.bands += [np.bincount(band, each, _BANDS) for each in (None, new != UNLABELLED)]
            yield table

    def _is_due(self, table: pa.Table, watched: int) -> Array | bool:
        if self.negative_until is None:
            return False
        if "time" not in table.column_names:
            return watched <= self.negative_until
        return minutes_in(table) <= self.negative_until


def assumed_in(table: pa.Table) -> Array:
    """Mark the rows that are negative only because no label came in time."""
    if "assumed" not in table.column_names:
        return np.zeros(len(table), bool)
    return table["assumed"].to_numpy()


def _bands(table: pa.Table, spec: OutputSpec) -> Array:
    probabilities, positive = (
        spec.correction.probabilities(scores_in(table)),
        spec.score_spec.positive,
    )
    score = probabilities.max(1) if positive is None else probabilities[:, positive]
    return np.clip(np.ceil(score * _BANDS).astype(int) - 1, 0, _BANDS - 1)


def coverage_table(batches: Iterable[Relabelling]) -> pd.DataFrame:
    """Tabulate coverage by score: labels that come sooner for some scores bias every metric."""
    rows, labelled = sum((each.bands for each in batches), np.zeros((2, _BANDS)))
    return pd.DataFrame(
        {
            "score": f"{band / _BANDS:g} to {(band + 1) / _BANDS:g}",
            "rows": int(rows[band]),
            "coverage": labelled[band] / rows[band],
        }
        for band in np.flatnonzero(rows).tolist()
    )
