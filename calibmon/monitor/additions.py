"""Scored rows -> one event: a new batch, more of a period, or labels for known rows."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from calibmon.causes.changes import compare_inputs
from calibmon.causes.profile import InputProfile
from calibmon.causes.summary import InputSummary
from calibmon.clock import now
from calibmon.monitor.changes import Changes
from calibmon.monitor.drafts import Draft
from calibmon.monitor.history import inputs_of
from calibmon.monitor.known_rows import KnownRows, entries_for, hashes_to_keep
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.monitor.replay import RECENT_BATCHES
from calibmon.monitor.row_index import REFERENCE, digest_entry, with_entries
from calibmon.pipeline.measuring import details_of
from calibmon.pipeline.scoring import ScoredRows
from calibmon.reports.wording import NO_ALARM, alarm_advice
from calibmon.results import BatchResult
from calibmon.scoring.ood_rows import OOD_ROWS
from calibmon.scoring.records import column_names, read_tables, with_column, write_tables
from calibmon.scoring.relabelling import NewLabels, assumed_in
from calibmon.scratch import scratch
from calibmon.state.batch import Batch, BatchDetails, FileRef, LabelTerms
from calibmon.state.events import Event, State
from calibmon.stats.classes import UNKNOWN, UNLABELLED
from calibmon.stats.predictions import add as added
from calibmon.stats.summary import HIGH_CONFIDENCE
from calibmon.store.failures import gone_explained, unless_gone
from calibmon.store.formats import DETAILS_FILE, HASHES_FILE, ROWS_FILE


@dataclass(frozen=True)
class Addition:
    """Holds what a delivery brings to the monitor as it stands."""

    delivered: ScoredRows
    new_rows: ScoredRows | None  # None if every row is known
    known: KnownRows | None  # None where the rows are too many to look up
    digests: Sequence[str]  # by which the delivery will be known
    start: int | None  # of its period, under `every`
    period: Batch | None  # the batch that its period has already

    @property
    def known_rows(self) -> int:
        return int(self.known.is_known.sum()) if self.known else 0


def add(
    monitor: OpenMonitor, head: Event, addition: Addition
) -> tuple[int, BatchResult | None] | None:
    """Commit a delivery, or return None if another process got in first.

    Return the position of the batch that answers for it, and a result if it has new rows.
    """
    name, rows = addition.delivered.source.name, addition.new_rows
    is_batch = rows is not None and addition.period is None
    title = name if is_batch else f"{'more' if rows else 'known'} rows: {name}"
    with monitor.draft(
        head, "batch" if is_batch else "update", title, addition.digests[0]
    ) as draft:
        plan = _Plan(monitor, draft, head.state, addition)
        position = plan.commit()
    if draft.event is None:
        return None
    if rows is None:
        return position, None
    state, batch = draft.event.state, monitor.timeline(draft.event.state).batch(position)
    document = replace(plan.changes.documents[position], alarms=alarm_advice(state.alarms))
    document = replace(document, standing="" if state.alarms else NO_ALARM)
    # A batch that comes late is judged in its place, but its result tells how things stand now.
    result = BatchResult.of(batch.name, batch.run_id, batch.outcome, state.alarms, document)
    return position, replace(
        result,
        read_inputs=partial(inputs_of, monitor, batch),
        known_rows=addition.known_rows,
        remarks=tuple(each.text for each in batch.distinct_remarks),
    )


class _Plan:
    def __init__(
        self, monitor: OpenMonitor, draft: Draft, state: State, addition: Addition
    ) -> None:
        self._monitor, self._draft, self._state, self._addition = monitor, draft, state, addition
        self._settings, self._timeline = (
            monitor.settings(state.baseline_id),
            monitor.timeline(state),
        )
        self._now, self.changes = now(), Changes(monitor, draft)

    def commit(self) -> int:
        addition, state, catalogue = self._addition, self._state, self._state.catalogued
        rows, period, entries = addition.new_rows, addition.period, []
        relabelled = self._with_labels_of_known_rows()
        if rows is None:
            assert addition.known is not None
            position = int(addition.known.positions.max())
        else:
            if period is None:
                batch, first_row = self._new_batch(rows), 0
                self.changes.measure(batch, rows.stored, rows.output.sample, rows.output.kept)
            else:
                batch = self._grown(relabelled.pop(period.position, period), rows)
                first_row = int(period.outcome.metrics["rows"])
                self.changes.measure(batch, sample=rows.output.sample)
            position = batch.position
            if rows.stored.keys is None or addition.delivered.stored.keys is None:
                catalogue = replace(catalogue, unindexed=(*catalogue.unindexed, position))
            else:
                entries = entries_for(
                    rows.stored.keys, addition.delivered.stored.keys, position, first_row
                )
            state = replace(state, arrivals=(*state.arrivals, self._now)[-RECENT_BATCHES:])
        for batch in relabelled.values():
            self.changes.measure(batch)
        withdrawals = catalogue.withdrawals if addition.known_rows else None
        entries += [digest_entry(digest, position, 0, withdrawals) for digest in addition.digests]
        # What points at the reference must go when the reference does.
        index = "reference_index" if position == REFERENCE else "index"
        segments = with_entries(getattr(catalogue, index), entries, self._draft.files)
        catalogue = replace(catalogue, **{index: segments})  # type: ignore[arg-type]
        self.changes.commit(*self.changes.replay(replace(state, catalogue=catalogue)))
        return position

    def _new_batch(self, rows: ScoredRows) -> Batch:
        """Return the batch before it is measured."""
        files, times, start = self._draft.files, rows.stored.times, self._addition.start
        time = times.median if times and start is None else start
        hashes = hashes_to_keep(rows.stored.keys) if rows.stored.keys else None
        return Batch(
            position=self._state.catalogued.last_position + 1,
            name=rows.source.name,
            run_id=self._draft.run.id,
            baseline=self._state.baseline_id,
            watched=self._now,
            time=time,
            order=self._timeline.last_order if time is None else time,
            revision=0,
            records=rows.uploaded or files.add_copy(files.own(ROWS_FILE), rows.stored.records.path),
            hashes=None if hashes is None else files.add_array(files.own(HASHES_FILE), hashes),
            details=files.add(files.own(DETAILS_FILE), self._details(rows)),
            terms=LabelTerms().with_rows(self._settings, self._now),
        )

    def _details(self, rows: ScoredRows) -> BatchDetails:
        against = self._monitor.loaded_baseline(self._state.baseline_id)
        details = details_of(rows, against.baseline.model, against, self._settings)
        if not (known := self._addition.known_rows):
            return details
        note = f"{known:,} more rows of {rows.source.name} were known, and are not counted again."
        return replace(details, notes=[note, *details.notes])

    def _grown(self, period: Batch, rows: ScoredRows) -> Batch:
        """Return a period's batch with the new rows after its own."""
        files, folder = self._draft.files, self.changes.folder_of(period.run_id)
        with (
            scratch() as temporary,
            gone_explained(period.name),
            files.stored.fetched(period.records) as earlier,
        ):
            paths = earlier, rows.stored.records.path
            shared = [name for name in column_names(paths[0]) if name in column_names(paths[1])]
            tables = itertools.chain(*map(read_tables, paths))
            write_tables(
                records := temporary / "rows.parquet",
                (with_column(own.select(shared), "assumed", assumed_in(own)) for own in tables),
            )
            terms = period.terms.with_rows(self._settings, self._now)
            batch = self.changes.revised(self._timeline.batch(period.position), terms, records)
        details = _joined_details(
            files.stored.read(period.details, BatchDetails),
            self._details(rows),
            rows.output.inputs,
            self._monitor.loaded_baseline(period.baseline).inputs,
        )
        return replace(
            batch,
            details=files.add(files.own(folder + DETAILS_FILE), details),
            hashes=self._joined_hashes(period, rows, files.own(folder + HASHES_FILE)),
        )

    def _joined_hashes(self, period: Batch, rows: ScoredRows, file: FileRef) -> FileRef | None:
        assert rows.stored.keys is not None
        if period.hashes is None or (new := hashes_to_keep(rows.stored.keys)) is None:
            return None
        with self._monitor.files.fetched(period.hashes) as earlier:
            return self._draft.files.add_array(file, np.concatenate([np.load(earlier), new]))

    def _with_labels_of_known_rows(self) -> dict[int, Batch]:
        """Return the earlier batches whose gaps the delivery fills. It corrects no label."""
        known, keys, relabelled = self._addition.known, self._addition.delivered.stored.keys, {}
        if known is None or keys is None:
            return {}
        spec = self._monitor.baseline(self._state.baseline_id).output_spec
        names = dict(enumerate(map(str, spec.score_spec.classes))) | {UNKNOWN: "(another class)"}
        for position, rows in known.by_batch():
            batch, rows = self._timeline.batch(position), rows[keys.labels[rows] != UNLABELLED]
            has_gaps = batch.unlabelled_rows or batch.terms.delay is not None
            if not len(rows) or not has_gaps or position < self._state.catalogued.first_position:
                continue
            labels = pd.Series(keys.labels[rows], index=known.rows[rows]).map(names)
            new = NewLabels(labels[~labels.index.duplicated()], fill_only=True)
            terms = batch.terms.with_rows(self._settings, self._now)
            with (
                unless_gone(),
                scratch() as folder,
                self._monitor.files.fetched(batch.records) as path,
            ):
                counts = new.apply(path, records := folder / "rows.parquet", spec, batch.watched)
                if counts.changes or batch.is_affected_by(terms):
                    relabelled[position] = self.changes.revised(batch, terms, records)
        return relabelled


def _joined_details(
    earlier: BatchDetails,
    later: BatchDetails,
    more: InputSummary | None,
    profile: InputProfile | None,
) -> BatchDetails:
    digests = earlier.provenance["data_digest"] + later.provenance["data_digest"]
    ood_rows = sorted(
        earlier.ood_rows + later.ood_rows,
        key=lambda row: (row["confidence"] <= HIGH_CONFIDENCE, row["novelty_p_value"]),
    )
    provenance = earlier.provenance | {"data_digest": hashlib.sha256(digests.encode()).hexdigest()}
    summary = added(earlier.input_summary, more)
    inputs, stored = compare_inputs(profile, summary), summary and summary.for_storage()
    return BatchDetails(
        earlier.options, provenance, ood_rows[:OOD_ROWS], later.notes, inputs, stored
    )
