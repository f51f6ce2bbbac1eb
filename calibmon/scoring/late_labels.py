"""Joining labels that arrive later onto stored records."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from calibmon.errors import CalibmonError
from calibmon.inputs.batches import BatchReader
from calibmon.inputs.columns import InputSchema
from calibmon.inputs.sources import Source
from calibmon.inputs.table import TEXT
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.records import (
    read_tables,
    scores_in,
    uncorrected_predictions,
    with_column,
    write_tables,
)
from calibmon.settings import Settings
from calibmon.stats.arrays import Array
from calibmon.stats.classes import UNLABELLED, encode_labels, factorize

_BANDS = 5


@dataclass
class Join:
    """What a file did to one batch, whose new records are at `path`."""

    path: Path
    matched: int = 0
    changes: int = 0
    filled: int = 0
    corrected: int = 0
    assumed: int = 0
    bands: Array = field(default_factory=lambda: np.zeros((2, _BANDS)))  # rows, and labelled rows


@dataclass(frozen=True)
class LateLabels:
    ids: pd.Index
    labels: pd.Series

    def may_be_between(self, ends: list[str]) -> bool:
        if not ends:
            return False
        first, last = ((len(end), end) for end in ends)
        at = bisect.bisect_left(self._ordered, first)
        return at < len(self._ordered) and self._ordered[at] <= last

    @cached_property
    def _ordered(self) -> list[tuple[int, str]]:
        return sorted((len(each), each) for each in self.ids.tolist())


def read_late_labels(source: Source, settings: Settings, output_spec: OutputSpec) -> LateLabels:
    score_spec, lists_positives = output_spec.score_spec, settings.negative_after is not None
    if lists_positives and not score_spec.binary:
        raise CalibmonError("`negative_after` needs a model with two classes.")
    if settings.target is None and not lists_positives:
        raise CalibmonError("Name the column of labels with --target.")
    only = replace(settings, time=None, weight=None, cluster=None, slice=())
    table = source.open([name for name in (settings.id, settings.target) if name], only)
    optional = ("target",) if lists_positives else ()
    reader = BatchReader(
        table, InputSchema(columns=()), only, optional=optional, may_be_empty=lists_positives
    )
    empty = pd.DataFrame({"row": [], "id": pd.Series(dtype=TEXT), "label": pd.Series(dtype=TEXT)})
    rows = pd.concat([batch.facts for batch in reader] or [empty], ignore_index=True)
    if "label" not in rows:
        if len(table.columns) > 1:  # one of the others may be the labels, under another name
            raise CalibmonError(
                f"{source.name} has no column {settings.target!r}. Name its labels with --target "
                "or, if every row is a positive, give a file with the ids alone."
            )
        rows["label"] = pd.Series(score_spec.event, index=rows.index, dtype=TEXT)

    def locate(position: int) -> str:
        return table.locate(rows["row"].iloc[position])

    rows["class"] = encode_labels(
        *factorize(rows["label"]),
        score_spec.classes,
        allow_unknown=output_spec.unknown_labels == "wrong",
        locate=locate,
    )
    rows = rows[rows["class"] != UNLABELLED].drop_duplicates(["id", "class"])
    if (bad := rows["id"].isna() | rows["id"].duplicated()).any():
        position = int(np.argmax(bad))
        problem = (
            "has no id"
            if pd.isna(rows["id"].iloc[position])
            else f"gives the id {rows['id'].iloc[position]!r} a second, different label"
        )
        raise CalibmonError(f"The label in {locate(position)} {problem}. Give each id one label.")
    return LateLabels(pd.Index(rows["id"]), rows["label"].reset_index(drop=True))


class Joiner:
    """`fill_only` is for a file that was applied before: it must not undo a later correction."""

    def __init__(self, labels: LateLabels, fill_only: bool, deadline: int | None) -> None:
        self._labels, self._fill_only, self._deadline = labels, fill_only, deadline
        self._known = np.zeros(len(labels.ids), dtype=bool)
        self._scores_seen: dict[str, Array] = {}

    @property
    def known_ids(self) -> int:
        return int(self._known.sum())

    def join(
        self, rows: Path, target: Path, output_spec: OutputSpec, watched: int, scorer: str
    ) -> Join:
        """`scorer` tells apart the models that may each have scored the same case."""
        join = Join(target)
        write_tables(target, self._joined(read_tables(rows), output_spec, watched, scorer, join))
        return join

    def _joined(
        self,
        tables: Iterable[pa.Table],
        output_spec: OutputSpec,
        watched: int,
        scorer: str,
        join: Join,
    ) -> Iterator[pa.Table]:
        def classes(table: pa.Table) -> Array:
            return uncorrected_predictions(table, output_spec, torch.device("cpu")).labels

        score_spec = output_spec.score_spec
        for table in tables:
            found = self._labels.ids.get_indexer(table["id"].to_pandas())
            matched, old = found >= 0, classes(table)
            probabilities = output_spec.correction.probabilities(scores_in(table))
            score = (
                probabilities.max(1)
                if score_spec.positive is None
                else probabilities[:, score_spec.positive]
            )
            self._check_one_case_per_id(found[matched], scores_in(table)[matched, -1], scorer)
            was_assumed = (
                table["assumed"].to_numpy()
                if "assumed" in table.column_names
                else np.zeros(len(table), bool)
            )
            taken = matched & ((old == UNLABELLED) | was_assumed | (not self._fill_only))
            text = (
                table["label"]
                .to_pandas()
                .astype(TEXT)
                .mask(taken, self._labels.labels.reindex(found).array)
            )
            assumed = (old == UNLABELLED) & ~taken & self._is_due(table, watched)
            if assumed.any():
                text = text.mask(assumed, str(score_spec.classes[1 - (score_spec.positive or 0)]))
            table = with_column(
                with_column(table, "label", text), "assumed", assumed | (was_assumed & ~taken)
            )
            new = classes(table)
            join.matched += int(matched.sum())
            join.changes += int(((new != old) | (was_assumed & taken)).sum())
            join.filled += int(((old == UNLABELLED) & (new != UNLABELLED)).sum())
            join.corrected += int(((old != UNLABELLED) & (new != old)).sum())
            join.assumed += int(assumed.sum())
            band = np.clip(np.ceil(score * _BANDS).astype(int) - 1, 0, _BANDS - 1)
            join.bands += [
                np.bincount(band, weights, _BANDS) for weights in (None, new != UNLABELLED)
            ]
            yield table

    def _is_due(self, table: pa.Table, watched: int) -> Array | bool:
        if self._deadline is None:
            return False
        if "time" not in table.column_names:
            return watched <= self._deadline
        return table["time"].to_numpy() <= np.datetime64(self._deadline, "ms")

    def _check_one_case_per_id(self, found: Array, scores: Array, scorer: str) -> None:
        """A case may be scored twice. An id whose scores differ names different cases."""
        seen = self._scores_seen.setdefault(scorer, np.full(len(self._known), np.nan))
        seen[found] = np.where(np.isnan(seen[found]), scores, seen[found])
        if (differs := ~np.isclose(seen[found], scores, rtol=1e-3, atol=1e-4)).any():
            raise CalibmonError(
                f"The id {self._labels.ids[found[np.argmax(differs)]]!r} belongs to several rows "
                "with different scores, so its label is ambiguous. Give --since DATE to look at "
                "recent batches only, or use an id that names one prediction."
            )
        self._known[found] = True


def coverage_table(joins: Iterable[Join]) -> pd.DataFrame:
    """Labels that arrive sooner for some scores bias every metric until all are in."""
    rows, labelled = sum((join.bands for join in joins), np.zeros((2, _BANDS)))
    return pd.DataFrame(
        {
            "score": f"{band / _BANDS:g} to {(band + 1) / _BANDS:g}",
            "rows": int(rows[band]),
            "coverage": labelled[band] / rows[band],
        }
        for band in np.flatnonzero(rows).tolist()
    )
