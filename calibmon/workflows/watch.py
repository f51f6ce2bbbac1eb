"""calibmon watch: add a batch to a monitor."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from calibmon.inputs.batches import expected_names
from calibmon.inputs.periods import split_by_period
from calibmon.inputs.sources import Named, Readable, Source
from calibmon.reports.artifacts import write_finding
from calibmon.scratch import scratch
from calibmon.store.formats import ROWS_FILE, Entry, Event, Result, State
from calibmon.store.runs import Run
from calibmon.workflows.assessing import assess
from calibmon.workflows.history import BASELINE_TAG, IDS_TAG, POSITION_TAG
from calibmon.workflows.monitor import Change, Monitor
from calibmon.workflows.presenting import add_evidently, log_finding, now, result_of
from calibmon.workflows.scored import ScoredRows, score
from calibmon.workflows.status import with_entries


@dataclass(frozen=True)
class Watched:
    result: Result
    is_new: bool = True
    is_outdated: bool = False  # it was compared with a reference that has since been replaced


class _BaselineChanged(Exception):
    """The monitor was promoted or replaced while the batch was being scored."""


def watch(monitor: Monitor, source: Source) -> Iterator[Watched]:
    """One result, or one for each period of the file."""
    baseline = monitor.head().state.baselines[-1]
    settings = monitor.settings(baseline)
    if settings.every is None:
        yield watch_batch(monitor, source, partial(_score_here, monitor, source))
        return
    _, scorer = monitor.model(baseline)
    input_schema = replace(scorer.input_schema, columns=monitor.baseline(baseline).columns)
    table = source.open(expected_names(input_schema, settings, scorer.saved), settings)
    with scratch() as folder:
        for period in split_by_period(table, settings, folder):
            yield watch_batch(monitor, period, partial(_score_here, monitor, period))


def watch_batch(
    monitor: Monitor, source: Named, scoring: Callable[[str, Path], ScoredRows]
) -> Watched:
    """`scoring` takes the baseline's id, and the folder that becomes the run's artifacts."""
    while True:
        head = monitor.head()
        baseline_id, key = head.state.baselines[-1], source.digest
        earlier = _earlier(monitor, head, key)
        if earlier is not None and earlier.is_outdated:
            key += f"-{head.state.baselines[0]}"  # once for each reference
            is_wanted = monitor.settings(baseline_id).again
            earlier = _earlier(monitor, head, key) or (None if is_wanted else earlier)
        if earlier is not None:
            monitor.tell_webhook(head)
            return earlier
        with suppress(_BaselineChanged), scratch() as folder:
            return _add_batch(monitor, scoring(baseline_id, folder), key, baseline_id, folder)


def _score_here(monitor: Monitor, source: Readable, baseline_id: str, folder: Path) -> ScoredRows:
    (_, scorer), settings = monitor.model(baseline_id), monitor.settings(baseline_id)
    return score(source, scorer, settings, folder, monitor.basis(baseline_id), optional=("target",))


def _earlier(monitor: Monitor, head: Event, key: str) -> Watched | None:
    if (run_id := monitor.ledger.published("batch", key)) is None:
        return None
    event = monitor.ledger.read(run_id)
    is_outdated = event.state.baselines[0] != head.state.baselines[0]
    return Watched(event.entries[0].result, is_new=False, is_outdated=is_outdated)


def _add_batch(
    monitor: Monitor, rows: ScoredRows, key: str, baseline_id: str, folder: Path
) -> Watched:
    basis, settings = monitor.basis(baseline_id), monitor.settings(baseline_id)
    baseline, source, elsewhere = basis.baseline, rows.source, rows.records.run_id
    finding, evidence = assess(rows, baseline, baseline.model, settings)
    pictures, started = write_finding(folder, finding, settings.plots), now()
    ids = json.dumps(rows.output.ids)

    def prepare(state: State, run: Run) -> Change:
        if state.baselines[-1] != baseline_id:
            monitor.ledger.discard(run.id)
            raise _BaselineChanged
        position = state.batches + 1
        standing = baseline.rules.after(state.standing, evidence, position, source.name)
        add_evidently(folder, rows.output.sample, basis, standing.alarms, settings)
        tags = {POSITION_TAG: str(position), BASELINE_TAG: baseline_id, IDS_TAG: ids}
        log_finding(run, folder, finding, standing.alarms, pictures, baseline.model, started, tags)
        diagnosis, metrics = finding.report.diagnosis, finding.report.metrics
        entry = Entry(
            result=result_of(finding, standing.alarms, run),
            position=position,
            revision=0,
            baseline=baseline_id,
            rows_run=elsewhere or run.id,
            rows_path=rows.records.path.as_posix() if elsewhere else ROWS_FILE,
            watched=started,
            evidence=evidence,
            standing_before=state.standing,
            verdict=diagnosis.verdict if diagnosis else "no labels",
            provenance=finding.provenance,
            ood_rows=[]
            if finding.ood_rows is None
            else json.loads(finding.ood_rows.to_json(orient="records")),
            notes=finding.notes,
        )
        state = replace(
            state,
            standings=state.standings | {baseline_id: standing},
            batches=position,
            pending_rows=state.pending_rows + int(metrics["rows"] - metrics["labelled_rows"]),
        )
        return Change(with_entries(state, (entry,)), (entry,))

    outcome = monitor.append(
        "batch", source.name, key, lambda head: head and _earlier(monitor, head, key), prepare
    )
    return Watched(outcome.entries[0].result) if isinstance(outcome, Event) else outcome
