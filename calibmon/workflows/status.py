"""A monitor's present state, from its last event alone."""

import statistics
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise

import pandas as pd

from calibmon.reports.artifacts import PAGE
from calibmon.reports.document import Document
from calibmon.store.formats import Baseline, Brief, Entry, State
from calibmon.store.ledger import Ledger

_RECENT = 10
_SHOWN = (
    "rows",
    "labelled_rows",
    "ece",
    "slope",
    "intercept_in_the_large",
    "mean_confidence",
    "ood_share",
)
_HEADINGS = {
    "labelled_rows": "labelled",
    "intercept_in_the_large": "shift",
    "mean_confidence": "confidence",
}
_HOUR = 3_600_000
_LEAST_ROUTINE_GAP = 60_000  # batches closer than this were a catch-up, not a routine


def with_entries(state: State, entries: tuple[Entry, ...]) -> State:
    """The state with these batches among its latest ones, if they are."""
    briefs = {brief.position: brief for brief in state.recent}
    for entry in entries:
        result = entry.result
        metrics = {name: result.metrics[name] for name in _SHOWN if name in result.metrics}
        briefs[entry.position] = Brief(
            result.batch,
            result.run_id,
            entry.position,
            entry.watched,
            result.status,
            entry.verdict,
            metrics,
        )
    return replace(state, recent=tuple(briefs[position] for position in sorted(briefs)[-_RECENT:]))


def status_document(ledger: Ledger, state: State, baseline: Baseline) -> Document:
    alarms = [alarm.message for alarm in state.standing.alarms]
    numbers = [
        f"Model: {baseline.model or 'scores saved with the rows'}",
        f"Reference: {baseline.data_name}, {baseline.reference.metrics['rows']:,.0f} rows",
        f"Batches: {state.batches:,}; rows waiting for a label: {state.pending_rows:,}",
    ]
    if baseline.output_spec.score_spec.binary:
        numbers.insert(1, f"Positive class: {baseline.output_spec.score_spec.event!r}")
    tables, links = {}, {"Charts": ledger.root.link("/model-metrics")}
    if state.recent:
        latest = state.recent[-1]
        numbers.append(f"Last batch: {latest.name}, watched {_when(latest.watched)}")
        rows = [
            {"batch": b.name, "status": b.status, "verdict": b.verdict} | b.metrics
            for b in reversed(state.recent)
        ]
        table = pd.DataFrame(rows).filter(["batch", "status", "verdict", *_SHOWN])
        tables["Latest batches"] = table.rename(columns=_HEADINGS)
        links["Latest report"] = ledger.root.sibling(latest.run_id).link(f"/artifacts/{PAGE}")
    title = f"Monitor {ledger.name}: {'alarm' if alarms else 'no alarm'}"
    return Document(title, alarms, numbers=numbers, tables=tables, links=links)


def overdue(state: State, now: int, limit_hours: float | None) -> str | None:
    """A sentence, if the next batch is late by the setting or by the monitor's own routine."""
    gaps = [b.watched - a.watched for a, b in pairwise(state.recent)]
    routine = [gap for gap in gaps if gap >= _LEAST_ROUTINE_GAP]
    limit = limit_hours and limit_hours * _HOUR
    if limit is None and len(routine) > 1:
        limit = 2 * statistics.median(routine)
    if not state.recent or limit is None or (waited := now - state.recent[-1].watched) <= limit:
        return None
    return (
        f"A batch is overdue: the last came {waited / _HOUR:.3g} hours ago, and the limit is "
        f"{limit / _HOUR:.3g}. Check the job that delivers or watches them."
    )


def _when(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).strftime("%Y-%m-%d %H:%M UTC")
