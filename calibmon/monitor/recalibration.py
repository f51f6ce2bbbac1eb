"""Choosing a monitor's rows for a correction. pipeline/correcting.py takes them to a version."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from calibmon.alarms.advice import broken_input
from calibmon.clock import now, parse_since
from calibmon.errors import CalibmonError
from calibmon.inputs.sources import Source
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.monitor.upgrade import timeline_of
from calibmon.pipeline.correcting import CalibrationSet, recalibrate_in
from calibmon.pipeline.provenance import provenance
from calibmon.pipeline.scoring import score
from calibmon.pipeline.trusting import LabelledPart
from calibmon.results import Recalibration
from calibmon.scoring.records import read_tables
from calibmon.scratch import scratch
from calibmon.settings import Settings
from calibmon.state.batch import Batch, FileRef, LabelTerms
from calibmon.state.events import Event
from calibmon.store.failures import gone_explained
from calibmon.store.formats import ROWS_FILE


def recalibrate(monitor: OpenMonitor, source: Source | None) -> Recalibration:
    head = monitor.head()
    settings = monitor.settings(head.state.baseline_id)
    if source is None:
        rows = _stored_rows(monitor, head, settings)
    else:
        rows = _given_rows(monitor, head.state.baseline_id, source, settings)
    rows = replace(rows.since(settings.since), broken=broken_input(head.state.alarms))
    return recalibrate_in(monitor.ledger.begin("recalibration", "recalibration"), rows, settings)


def _given_rows(
    monitor: OpenMonitor, baseline_id: str, source: Source, settings: Settings
) -> CalibrationSet:
    if settings.target is None:
        raise CalibmonError("Name the column of labels with --target.")
    against, (model, scorer) = monitor.loaded_baseline(baseline_id), monitor.model(baseline_id)
    unprofiled = replace(against, profile=None)  # A correction needs no novelty scores.
    with scratch() as folder:
        rows = score(
            source, scorer, settings, folder / "rows.parquet", unprofiled, optional=("id",)
        )
        return CalibrationSet.of(rows, model, scorer, against.profile, settings)


def _stored_rows(monitor: OpenMonitor, head: Event, settings: Settings) -> CalibrationSet:
    """Take the labelled batches that the version in use has scored, or else its reference."""
    baseline_id = head.state.baseline_id
    against, (model, scorer) = monitor.loaded_baseline(baseline_id), monitor.model(baseline_id)
    baseline, batches = against.baseline, _labelled_batches(monitor, head, settings)
    if batches:
        files, name = [batch.records for batch in batches], _span(batches)
        parts = [
            LabelledPart(
                _read(monitor, b.records, b.name), b.terms.restated(settings, now()), b.watched
            )
            for b in batches
        ]
    else:
        files, name = [FileRef(baseline_id, ROWS_FILE)], baseline.data_name
        # A promotion's rows were found trustworthy when they judged its correction.
        terms = LabelTerms(selective=baseline.promotion is not None).with_rows(settings, now())
        parts = [LabelledPart(_read(monitor, files[0], name), terms, 0)]
    for role in ("weight", "cluster", "time"):
        if getattr(settings, role) and not all(role in part.table.column_names for part in parts):
            raise CalibmonError(
                f"The stored rows were watched without `{role}`. Give --data FILE, with that "
                "column."
            )
    digest = hashlib.sha256(repr(files).encode()).hexdigest()  # No stored file ever changes.
    facts = provenance(name, digest, baseline.output_spec, scorer.device, baseline.model, settings)
    return CalibrationSet(
        parts, baseline.output_spec, model, scorer, against.sample, against.profile, facts
    )


def _labelled_batches(monitor: OpenMonitor, head: Event, settings: Settings) -> list[Batch]:
    with timeline_of(monitor.ledger, head) as timeline:
        scored = timeline.scored_by(head.state.baseline_id)
        batches = [b for b in scored if b.outcome.metrics["labelled_rows"] and not b.is_spoiled]
    if settings.since is None:
        return batches
    # With a `time` column, `since` chooses rows; without one, batches by when they were watched.
    since = parse_since(settings.since)
    if not (batches := [batch for batch in batches if settings.time or batch.watched >= since]):
        raise CalibmonError(
            f"No labelled batch was watched since {settings.since}. Give an earlier date."
        )
    return batches


def _read(monitor: OpenMonitor, file: FileRef, name: str) -> pa.Table:
    with gone_explained(name), monitor.files.fetched(file) as path:
        return pa.concat_tables(read_tables(path))


def _span(batches: Sequence[Batch]) -> str:
    first, last = batches[0].name, batches[-1].name
    return first if len(batches) == 1 else f"{len(batches)} batches, {first} to {last}"
