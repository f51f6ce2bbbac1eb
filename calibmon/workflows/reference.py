"""Reference rows -> the basis that batches are compared with."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calibmon.alarms.rules import AlarmRules
from calibmon.inputs.features import as_in_reference
from calibmon.inputs.sources import Source
from calibmon.novelty.fitting import LEAST_ROWS, fit_profile
from calibmon.reports.wording import BatchReport
from calibmon.scoring.model_pass import numeric_names
from calibmon.scoring.records import Records, read_tables, with_column, write_tables
from calibmon.scoring.scorer import Scorer
from calibmon.scratch import scratch
from calibmon.settings import Settings
from calibmon.stats.accuracy import AccuracyModel
from calibmon.stats.grouping import WHOLE
from calibmon.stats.measure import measure_with_summaries
from calibmon.stats.report import Options, ReferenceStats, Report
from calibmon.store.basis import Basis
from calibmon.store.formats import Baseline, ModelRef
from calibmon.workflows.provenance import provenance_of, with_counts
from calibmon.workflows.scored import ScoredRows, score


def make_basis(
    rows: ScoredRows, model: ModelRef | None, settings: Settings
) -> tuple[Basis, BatchReport]:
    """`rows` were scored with `builds_profile`; their records gain the novelty p-values."""
    views, records, notes = rows.output.views, rows.records, list(rows.notes)
    assert views is not None
    columns = as_in_reference(rows.output.columns, rows.output.sample.features)
    logits = records.output_spec.correction.uncorrected_logits(views.scores)
    clusters = views.facts["cluster"].to_numpy() if "cluster" in views.facts else None
    fitted = fit_profile(views.view, logits, numeric_names(columns), clusters, settings.seed)
    if fitted is None:
        notes.append(
            f"Rows unlike the reference cannot be flagged: that needs a reference of {LEAST_ROWS} "
            "rows, in several clusters if it has any."
        )
    else:
        _add_novelty(records.path, pd.Series(fitted[1], index=views.facts["row"]))
    report, reference, rules = measure_reference(replace(records), settings)
    baseline = Baseline(
        model,
        {},
        columns,
        records.output_spec,
        reference,
        rules,
        rows.source.name,
        fitted is not None,
    )
    facts = with_counts(provenance_of(rows, model, settings), report)
    basis = Basis(baseline, fitted[0] if fitted else None, rows.output.sample)
    return basis, BatchReport(rows.source.name, report, facts, notes=notes)


def _add_novelty(path: Path, by_row: pd.Series) -> None:
    draft = path.with_suffix(".draft")
    tables = read_tables(path)
    write_tables(
        draft,
        (
            with_column(t, "novelty", by_row.reindex(np.asarray(t["row"])).to_numpy())
            for t in tables
        ),
    )
    draft.replace(path)


def measure_reference(
    records: Records, settings: Settings
) -> tuple[Report, ReferenceStats, AlarmRules]:
    report, summaries = measure_with_summaries(records, Options.of(settings))
    accuracy = AccuracyModel.of(summaries[WHOLE], records.score_spec.positive)
    rules = AlarmRules.of(summaries, records.score_spec, settings.false_alarm_rate)
    return report, ReferenceStats(report.confidence, report.metrics, accuracy), rules


def passing_basis(scorer: Scorer, model: ModelRef | None, settings: Settings, **how: Any) -> Basis:
    """Of the setting `reference`, where no monitor is to keep it. `how` is passed to `score`."""
    source = Source.of(settings.reference, "the reference")
    with scratch() as folder:
        rows = score(
            source,
            scorer,
            settings,
            folder,
            builds_profile=True,
            optional=("target", "id", "time"),
            **how,
        )
        return make_basis(rows, model, settings)[0]
