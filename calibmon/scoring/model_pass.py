"""The one pass through the model: batches in, records on disk and a few bounded extras out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from calibmon.errors import CalibmonError
from calibmon.inputs.batches import BatchReader, Chunk
from calibmon.inputs.columns import Column
from calibmon.inputs.table import chunk_rows
from calibmon.novelty.explaining import explain
from calibmon.scoring.output_spec import OutputSpec, ScoreStats
from calibmon.scoring.records import (
    locator,
    record_table,
    uncorrected_predictions,
    write_tables,
)
from calibmon.scoring.sample import Sample, ViewSample
from calibmon.scoring.scorer import Scorer
from calibmon.serving.flavours.base import Scored
from calibmon.serving.novelty import FLAG_LEVEL, Profile
from calibmon.serving.views import View, view_of
from calibmon.stats.arrays import Array, to_tensor
from calibmon.stats.predictions import add
from calibmon.stats.summary import HIGH_CONFIDENCE
from calibmon.stats.validation import as_score_matrix, check_scores

OOD_ROWS = 20
_CLASSES_GUESS = 256


@dataclass(frozen=True)
class ScoringOutput:
    """Adds up over chunks."""

    first: Scored  # one row's answer, for what the model says about its scores
    columns: tuple[Column, ...]
    sample: Sample
    score_stats: ScoreStats | None  # where the reading is still to be settled
    views: ViewSample | None  # where a profile is to be built
    ood_rows: pd.DataFrame | None  # where there is a profile, and it flagged rows

    def __add__(self, other: "ScoringOutput") -> "ScoringOutput":
        tables = [table for table in (self.ood_rows, other.ood_rows) if table is not None]
        return replace(
            self,
            sample=self.sample + other.sample,
            score_stats=add(self.score_stats, other.score_stats),
            views=add(self.views, other.views),
            ood_rows=_strangest(pd.concat(tables)) if tables else None,
        )


@dataclass(frozen=True)
class Job:
    """`reading` and `profile` are known for a batch, and are still to be found for a reference."""

    seed: int
    output_spec: OutputSpec | None = None
    profile: Profile | None = None
    builds_profile: bool = False


def numeric_names(columns: Iterable[Column]) -> list[Any]:
    return [
        column.name for column in columns if column.kind in ("number", "boolean", "tensor", "image")
    ]


def run_model(
    reader: BatchReader, batches: Iterable[Chunk], scorer: Scorer, job: Job, path: Path
) -> ScoringOutput:
    """Score `batches`, which come from `reader`, and write their records to `path`."""
    random = np.random.default_rng(job.seed)
    total: ScoringOutput | None = None

    def tables() -> Iterator[pa.Table]:
        nonlocal total
        classes = len(job.output_spec.score_spec.classes) if job.output_spec else _CLASSES_GUESS
        for batch in batches:
            while len(batch.facts):
                # The reader bounds a batch's inputs; its scores must be bounded too.
                step = chunk_rows(classes)
                first, batch = batch.take(slice(step)), batch.take(slice(step, None))
                table, part = _score_batch(
                    reader, first, scorer, job, random.random(len(first.facts))
                )
                total, classes = add(total, part), part.first.scores.shape[1]
                yield table

    write_tables(path, tables())
    assert total is not None
    return total


def _score_batch(
    reader: BatchReader, batch: Chunk, scorer: Scorer, job: Job, keys: Array
) -> tuple[pa.Table, ScoringOutput]:
    profile, output_spec, where = job.profile, job.output_spec, reader.table.locate("{}")
    scored = scorer.score(batch, hidden=job.builds_profile or bool(profile and profile.hidden))
    scores = as_score_matrix(to_tensor(scored.scores))
    table = record_table(batch.facts, scored.scores)
    check_scores(
        scores, output_spec.score_spec.output if output_spec else "logits", locator(table, where)
    )
    score_stats = views = ood_rows = None
    if output_spec is None:
        score_stats = ScoreStats.of(
            scores, frozenset(table["label"].unique().drop_null().to_pylist())
        )
    else:
        if max(scores.shape[1], 2) != len(output_spec.score_spec.classes):
            raise CalibmonError(
                f"{reader.table.name} has {scores.shape[1]} scores a row, but the reference has "
                f"{len(output_spec.score_spec.classes)} classes. Give one score per class."
            )
        uncorrected_predictions(
            table, output_spec, scores.device, where
        )  # a bad label fails at once
    if job.builds_profile:
        texts = [column.name for column in reader.columns if column.kind == "text"]
        view = view_of(
            batch.features, numeric_names(reader.columns), texts, scored.hidden, len(keys)
        )
        views = ViewSample.of(view, batch, scored.scores, keys)
    elif profile is not None and output_spec is not None:
        view = view_of(
            batch.features, profile.numeric, profile.categorical, scored.hidden, len(keys)
        )
        novelty, ood_rows = _novelty(profile, output_spec, view, batch, scored.scores)
        table = table.append_column("novelty", pa.array(novelty))
    first = replace(scored, scores=scored.scores[:1].copy(), hidden=None)
    sample = Sample.of(batch, scored.scores, keys)
    return table, ScoringOutput(
        first,
        reader.columns,
        sample,
        score_stats,
        views,
        ood_rows,
    )


def _novelty(
    profile: Profile, output_spec: OutputSpec, view: View, batch: Chunk, scores: Array
) -> tuple[Array, pd.DataFrame | None]:
    """Every row's p-value, and a table of the strangest rows."""
    logits = output_spec.correction.uncorrected_logits(scores)
    strangeness = profile.strangeness(view, logits)
    p_values = profile.p_values(strangeness)
    flagged = np.flatnonzero(p_values <= FLAG_LEVEL)
    if not len(flagged):
        return p_values, None
    probabilities = output_spec.correction.probabilities(scores[flagged])
    table = _strangest(
        batch.facts.filter(["id", "row"])
        .iloc[flagged]
        .set_axis(flagged)
        .assign(
            predicted=np.array(list(map(str, output_spec.score_spec.classes)))[
                probabilities.argmax(1)
            ],
            confidence=probabilities.max(1),
            novelty_p_value=p_values[flagged],
            strangeness=strangeness[flagged],
        )
    )
    rows = table.index.to_numpy()
    return p_values, table.assign(why=explain(profile, view.take(rows), logits[rows]))


def _strangest(table: pd.DataFrame) -> pd.DataFrame:
    """Confident rows first: those are the ones that people act on."""
    order = np.lexsort([-table["strangeness"], table["confidence"] <= HIGH_CONFIDENCE])
    return table.iloc[order[:OOD_ROWS]]
