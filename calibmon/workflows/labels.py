"""calibmon labels: join outcomes that arrive later, and measure again without scoring again."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from calibmon.alarms.rules import AlarmState
from calibmon.errors import CalibmonError
from calibmon.inputs.sources import Source
from calibmon.reports.artifacts import write_finding, write_page
from calibmon.reports.document import Document, as_markdown
from calibmon.reports.wording import BatchReport
from calibmon.scoring.late_labels import Join, Joiner, LateLabels, coverage_table, read_late_labels
from calibmon.scoring.records import Records
from calibmon.scratch import scratch
from calibmon.settings import Settings
from calibmon.store.formats import ROWS_FILE, Entry, Event, Result, State
from calibmon.store.runs import DESCRIPTION, Run
from calibmon.workflows.assessing import measure_batch
from calibmon.workflows.history import BatchRun, batch_runs, current_entries, download_rows
from calibmon.workflows.monitor import Change, Monitor
from calibmon.workflows.presenting import document_for, now, result_of
from calibmon.workflows.provenance import with_counts
from calibmon.workflows.publishing import DESCRIPTION_FILE, STAGED
from calibmon.workflows.status import with_entries

_DAY = 86_400_000


@dataclass(frozen=True)
class Labelled:
    results: list[Result]  # one for each batch that the file has labels for
    counts: dict[str, int]
    coverage: pd.DataFrame
    in_alarm: bool

    def document(self, name: str) -> Document:
        counts = ", ".join(
            f"{count:,} {what.replace('_', ' ')}" for what, count in self.counts.items()
        )
        tables = (
            {"Label coverage of these batches, by score": self.coverage}
            if len(self.coverage)
            else {}
        )
        notes = []
        if self.counts["unknown"] and not self.counts["matched"]:
            notes.append(
                "No id in the file belongs to a watched row. Watch their batch first, and check "
                "that both files spell the ids alike."
            )
        return Document(f"{name}: {counts}", tables=tables, notes=notes)


@dataclass
class _Plan:
    """What the file would do to the monitor as it stands."""

    entries: dict[int, Entry] = field(default_factory=dict)  # from the earliest batch concerned on
    joins: dict[int, Join] = field(default_factory=dict)
    known_ids: int = 0


def add_labels(monitor: Monitor, source: Source) -> Labelled:
    baseline_id = monitor.head().state.baselines[-1]
    settings, output_spec = monitor.settings(baseline_id), monitor.baseline(baseline_id).output_spec
    if settings.id is None or "id" not in monitor.baseline(baseline_id).settings:
        raise CalibmonError(
            "Late labels are joined on an id, and this monitor has none. Repeat calibmon init with "
            "--id COLUMN --replace, and then watch the batches with --again."
        )
    labels, plan = read_late_labels(source, settings, output_spec), _Plan()
    with scratch() as folder:

        def needless(head: Event | None) -> Event | None:
            nonlocal plan
            assert head is not None
            is_repeat = monitor.ledger.published("labels", source.digest) is not None
            plan = _make_plan(monitor, head, labels, settings, is_repeat, folder / head.run_id)
            return (
                head
                if is_repeat and not any(join.changes for join in plan.joins.values())
                else None
            )

        def prepare(state: State, run: Run) -> Change:
            change = _apply(monitor, state, run, plan)
            outcome = _outcome(plan, labels, change.state, change.entries)
            run.log_metrics(
                {f"labels/{name}": count for name, count in outcome.counts.items()}, now()
            )
            facts = {"data": source.name, "data_digest": source.digest}
            run.log_facts(facts, {DESCRIPTION: as_markdown(outcome.document(source.name))})
            return change

        event = monitor.append("labels", f"labels: {source.name}", source.digest, needless, prepare)
    changed = any(join.changes for join in plan.joins.values())
    return _outcome(plan, labels, event.state, event.entries if changed else ())


def _make_plan(
    monitor: Monitor,
    head: Event,
    labels: LateLabels,
    settings: Settings,
    is_repeat: bool,
    folder: Path,
) -> _Plan:
    deadline = (
        None if settings.negative_after is None else now() - int(settings.negative_after * _DAY)
    )

    def may_concern(batch: BatchRun) -> bool:
        has_gaps = deadline is not None and batch.labelled_rows < batch.rows
        return batch.position <= head.state.batches and (
            has_gaps or labels.may_be_between(batch.ids)
        )

    batches = list(filter(may_concern, batch_runs(monitor, settings.since)))
    if not batches:
        return _Plan()
    entries = current_entries(monitor, head, min(batch.position for batch in batches))
    joiner, joins = Joiner(labels, fill_only=is_repeat, deadline=deadline), {}
    for batch in batches:
        entry = entries[batch.position]
        baseline = monitor.baseline(entry.baseline)
        with scratch() as download:
            join = joiner.join(
                download_rows(monitor, entry, download),
                folder / STAGED / batch.run_id / ROWS_FILE,
                baseline.output_spec,
                entry.watched,
                scorer=(baseline.model and baseline.model.family) or "",
            )
        if join.matched or join.changes:
            joins[batch.position] = join
    return _Plan(entries, joins, joiner.known_ids)


def _apply(monitor: Monitor, state: State, run: Run, plan: _Plan) -> Change:
    """Replays the alarms from the earliest changed batch, so the order of files cannot matter."""
    changed = {position: join for position, join in plan.joins.items() if join.changes}
    standings: dict[str, AlarmState] = {}
    entries = []
    for position, entry in sorted(plan.entries.items()):
        if position not in changed and entry.baseline not in standings:
            continue
        baseline, finding = monitor.baseline(entry.baseline), None
        before = standings.get(entry.baseline, entry.standing_before)
        if position in changed:
            entry, finding = _remeasured(monitor, entry, changed[position], run)
        standings[entry.baseline] = after = baseline.rules.after(
            before, entry.evidence, position, entry.result.batch
        )
        result = replace(entry.result, alarms=after.alarms)
        if finding is not None:
            own = monitor.run(result.run_id)
            result = result_of(finding, after.alarms, own)
            folder, document = (
                changed[position].path.parents[1],
                document_for(finding, after.alarms, own),
            )
            write_page(
                folder,
                document,
                write_finding(folder, finding, monitor.settings(entry.baseline).plots),
            )
            (folder / DESCRIPTION_FILE).write_text(as_markdown(document), encoding="utf-8")
            run.upload(folder, f"{STAGED}/{own.id}")
        entries.append(replace(entry, result=result, standing_before=before))
    pending = state.pending_rows - sum(join.filled for join in changed.values())
    state = replace(state, standings=state.standings | standings, pending_rows=pending)
    return Change(with_entries(state, tuple(entries)), tuple(entries))


def _remeasured(monitor: Monitor, entry: Entry, join: Join, run: Run) -> tuple[Entry, BatchReport]:
    baseline = monitor.baseline(entry.baseline)
    report, evidence = measure_batch(
        Records(join.path, baseline.output_spec), baseline, monitor.settings(entry.baseline)
    )
    entry = replace(
        entry,
        revision=entry.revision + 1,
        rows_run=run.id,
        rows_path=f"{STAGED}/{entry.result.run_id}/{ROWS_FILE}",
        evidence=evidence,
        verdict=report.diagnosis.verdict if report.diagnosis else "no labels",
        provenance=with_counts(entry.provenance, report),
    )
    ood_rows = pd.DataFrame(entry.ood_rows) if entry.ood_rows else None
    return entry, BatchReport(
        entry.result.batch, report, entry.provenance, baseline.reference, ood_rows, entry.notes
    )


def _outcome(plan: _Plan, labels: LateLabels, state: State, updated: tuple[Entry, ...]) -> Labelled:
    entries = plan.entries | {entry.position: entry for entry in updated}
    joins = plan.joins.values()
    counts = {
        "matched": plan.known_ids,
        "unknown": len(labels.ids) - plan.known_ids,
        "corrected": sum(join.corrected for join in joins),
        "assumed_negative": sum(join.assumed for join in joins),
        "pending": state.pending_rows,
    }
    results = [entries[position].result for position in sorted(plan.joins)]
    return Labelled(results, counts, coverage_table(joins), bool(state.standing.alarms))
