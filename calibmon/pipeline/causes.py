"""Scored rows become a profile of the reference's inputs, or a search for segments."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from calibmon.alarms.alarm import Alarm
from calibmon.causes.profile import InputProfile, fit_input_profile
from calibmon.causes.segments import SegmentSearch, find_segments
from calibmon.inputs.batches import Chunk
from calibmon.inputs.columns import Column
from calibmon.pipeline.scoring import ScoredRows
from calibmon.reports.wording import BatchReport
from calibmon.scoring.kept_rows import KeptRows
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.records import row_count
from calibmon.scoring.scorer import Scorer
from calibmon.settings import Settings
from calibmon.stats.arrays import Array

_NO_COLUMNS = "the model has no input that a rule can name; name some in `features` or `slice`"
_NO_LABELS = "no row has a label"
_EXPLAIN = "To see which rows are affected, run calibmon explain --batch FILE on the batch's file."


def profile_inputs(
    rows: ScoredRows, columns: Sequence[Column], scorer: Scorer
) -> InputProfile | None:
    """Profile a reference that was scored with `builds_profile`."""
    sample, views = rows.output.sample, rows.output.views
    correction = rows.stored.records.output_spec.correction
    assert views is not None
    # Both samples keep the rows with the smallest keys, and the larger one has their facts.
    facts, periods = views.facts.iloc[pd.Index(views.keys).get_indexer(sample.keys)], None
    if "time" in facts or "cluster" in facts:
        periods = facts["time" if "time" in facts else "cluster"].to_numpy().astype(np.int64)

    def predict(features: pd.DataFrame) -> Array:
        probes = Chunk(features, pd.DataFrame({"row": range(len(features))}))
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return correction.probabilities(scorer.score(probes, hidden=False).scores)

    return fit_input_profile(
        columns,
        sample.features,
        correction.probabilities(sample.scores),
        row_count(rows.stored.records.path),
        periods,
        predict if scorer.flavour is not None else None,
    )


def search_segments(kept: KeptRows | None, spec: OutputSpec, seed: int) -> SegmentSearch:
    if kept is None:
        return SegmentSearch(obstacle=_NO_COLUMNS)
    return find_segments(*kept.labelled(spec), seed)


def with_causes(
    batch: BatchReport,
    kept: KeptRows | None,
    spec: OutputSpec,
    alarms: Sequence[Alarm],
    settings: Settings,
) -> BatchReport:
    """Put broken inputs first. Search for segments on request, or if an alarm has no such cause."""
    batch, diagnosis = replace(batch, inputs=batch.inputs.given(alarms)), batch.report.diagnosis
    if diagnosis is None:
        return (
            replace(batch, search=SegmentSearch(obstacle=_NO_LABELS))
            if settings.segments
            else batch
        )
    is_due = alarms and not diagnosis.is_waiting and all(own.kind != "input" for own in alarms)
    if settings.segments or (is_due and kept):
        return replace(batch, search=search_segments(kept, spec, settings.seed))
    if is_due and batch.inputs.changes:  # The labels came later, and a batch stores no inputs.
        return replace(batch, notes=[*batch.notes, _EXPLAIN])
    return batch
