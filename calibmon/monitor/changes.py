"""The batches that one event adds or changes: each is measured, and then all are committed."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from cachetools import LRUCache

from calibmon.clock import now
from calibmon.monitor.announcing import DESCRIPTION_FILE, STAGED
from calibmon.monitor.drafts import Draft
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.monitor.replay import with_batches
from calibmon.pipeline.causes import with_causes
from calibmon.pipeline.measuring import Measured, measure_rows
from calibmon.pipeline.publishing import batch_publication, evidently_files, publish
from calibmon.pipeline.scoring import StoredRows
from calibmon.reports.document import Document
from calibmon.reports.trend import largest_effects, shifts_of_largest
from calibmon.reports.wording import outcome_of
from calibmon.scoring.kept_rows import KeptRows
from calibmon.scoring.records import Records
from calibmon.scoring.row_times import RowTimes
from calibmon.scoring.sample import Sample
from calibmon.state.batch import Batch, BatchDetails, LabelTerms
from calibmon.state.events import State
from calibmon.stats.accuracy_record import CHECKED_BATCHES, ERROR
from calibmon.store.formats import ROWS_FILE
from calibmon.store.runs import write_files

# A report holds some of its rows, so an event that changes many batches measures them twice.
_KEPT_REPORTS = 16
_SEARCHED_BATCHES = 128
# A parameter can never change, and these do as labels or a period's rows come in.
_CHANGING = {"rows", "positives"}
_CHANGING_IN_A_PERIOD = _CHANGING | {"data_digest", "resampling_unit"}


@dataclass(frozen=True)
class _Change:
    batch: Batch
    sample: Sample | None  # of the rows that it has gained
    kept: KeptRows | None  # if those are all its rows


class Changes:
    def __init__(self, monitor: OpenMonitor, draft: Draft) -> None:
        self._monitor, self._draft = monitor, draft
        self._changes: dict[int, _Change] = {}
        self._measured: LRUCache[int, Measured] = LRUCache(_KEPT_REPORTS)
        self._errors: dict[int, list[float]] = {}
        self.documents: dict[int, Document] = {}

    def folder_of(self, run_id: str) -> str:
        """Return where a batch's new files go. An earlier batch's are copied to its run later."""
        return "" if run_id == self._draft.run.id else f"{STAGED}/{run_id}/"

    def revised(self, batch: Batch, terms: LabelTerms, records: Path | None = None) -> Batch:
        """Return an earlier batch's next revision, which is still to be measured."""
        path, file = self.folder_of(batch.run_id) + ROWS_FILE, batch.records
        if records is not None:
            file = self._draft.files.add_copy(self._draft.files.own(path), records)
        return replace(batch, revision=batch.revision + 1, terms=terms, records=file)

    def measure(
        self,
        batch: Batch,
        rows: StoredRows | None = None,
        sample: Sample | None = None,
        kept: KeptRows | None = None,
    ) -> None:
        """Measure a batch by its new files and terms, or on `rows` if those are at hand."""
        measured = self._measured[batch.position] = self._measure(batch, rows)
        metrics = measured.report.metrics
        times = measured.times or RowTimes.at(
            batch.watched, int(metrics["rows"]), int(metrics["rows"] - metrics["labelled_rows"])
        )
        inputs = self._monitor.files.read(batch.details, BatchDetails).inputs
        batch = replace(
            batch,
            input_effects=largest_effects(inputs),
            slice_shifts=shifts_of_largest(measured.report),
            outcome=outcome_of(measured.report.spoiled() if batch.is_spoiled else measured.report),
            evidence=measured.evidence,
            inputs=inputs.evidence,
            unlabelled_rows=times.unlabelled,
            first_gap=times.first_gap_after(None),
            unsettled_since=times.first_gap_after(batch.terms.settled_until),
        )
        self._changes[batch.position] = _Change(batch, sample, kept)

    def replay(self, state: State) -> tuple[State, list[int]]:
        """Return the monitor's next state, and the batches whose kinds of alarm change with it."""
        batches = [change.batch for change in self._changes.values()]
        return with_batches(state, batches, self._draft.files)

    def commit(self, state: State, restated: list[int]) -> None:
        """Write each batch's report, with the alarms that it has in `state`, and commit that."""
        timeline = self._monitor.timeline(state)
        for position, change in self._changes.items():
            self._write_report(replace(change, batch=timeline.batch(position)), state)
        self._draft.commit(state, list(self._changes), restated)

    def _measure(self, batch: Batch, rows: StoredRows | None) -> Measured:
        files, baseline = self._monitor.files, self._monitor.baseline(batch.baseline)
        measure = partial(
            measure_rows,
            options=files.read(batch.details, BatchDetails).options,
            terms=batch.terms,
            watched=batch.watched,
            baseline=baseline,
            fetch_reference=partial(files.reference_records, batch.baseline),
            estimate_errors=self._estimate_errors(batch),
        )
        if rows is not None:
            return measure(rows)
        with files.fetched(batch.records) as path:
            return measure(StoredRows.of(Records(path, baseline.output_spec)))

    def _estimate_errors(self, batch: Batch) -> list[float]:
        """Return the estimated accuracy's errors in the labelled batches before this one."""
        if batch.position not in self._errors:
            assert self._draft.head is not None
            stored = self._monitor.timeline(self._draft.head.state).before(batch)
            earlier = (
                self._changes[own.position].batch if own.position in self._changes else own
                for own in islice(stored, _SEARCHED_BATCHES)
            )
            errors = (own.outcome.metrics[ERROR] for own in earlier if ERROR in own.outcome.metrics)
            self._errors[batch.position] = list(islice(errors, CHECKED_BATCHES))
        return self._errors[batch.position]

    def _write_report(self, change: _Change, state: State) -> None:
        monitor, draft, batch, sample = self._monitor, self._draft, change.batch, change.sample
        baseline, settings = monitor.baseline(batch.baseline), monitor.settings(batch.baseline)
        measured = self._measured.get(batch.position) or self._measure(batch, None)
        details = monitor.files.read(batch.details, BatchDetails)
        report = measured.batch_report(batch.name, details, baseline)
        if batch.is_spoiled:
            report = replace(report, report=report.report.spoiled())
        report = with_causes(report, change.kept, baseline.output_spec, batch.alarms, settings)
        evidently = {}
        if sample is not None:
            against = monitor.loaded_baseline(batch.baseline)
            evidently = evidently_files(sample, against, batch.alarms, settings)
        publication, self.documents[batch.position] = batch_publication(
            replace(report, remarks=batch.distinct_remarks),
            state.acknowledging(batch.alarms),
            baseline.model,
            settings.plots,
            draft.run.sibling(batch.run_id),
            evidently,
        )
        if folder := self.folder_of(batch.run_id):
            staged = publication.with_files({DESCRIPTION_FILE: publication.description.encode()})
            write_files(draft.files.path(draft.files.own(folder)), staged.files)
            return
        changing = _CHANGING_IN_A_PERIOD if settings.every else _CHANGING
        params = {name: value for name, value in publication.params.items() if name not in changing}
        tags = {**publication.tags, "calibmon.position": str(batch.position)}
        publish(draft.run, replace(publication, params=params, tags=tags), now())
