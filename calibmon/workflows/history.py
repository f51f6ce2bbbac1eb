"""Looking up a monitor's past batches."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from calibmon.errors import CalibmonError
from calibmon.store.formats import Entry, Event
from calibmon.store.runs import PREFIX
from calibmon.workflows.monitor import Monitor

IDS_TAG, POSITION_TAG, BASELINE_TAG = "calibmon.ids", "calibmon.position", "calibmon.baseline"


@dataclass(frozen=True)
class BatchRun:
    run_id: str
    position: int
    baseline: str
    ids: list[str]  # the first and the last, or none
    rows: int
    labelled_rows: int


def parse_since(since: str | None) -> pd.Timestamp | None:
    if since is None:
        return None
    date = pd.to_datetime(since, format="ISO8601", errors="coerce", utc=True)
    if pd.isna(date):
        raise CalibmonError(f"`since` cannot be {since!r}. Write a date such as 2025-03-31.")
    return date.tz_localize(None)


def batch_runs(monitor: Monitor, watched_since: str | None = None) -> list[BatchRun]:
    """In the order in which they were added."""
    since = parse_since(watched_since)
    found = [
        BatchRun(
            run.info.run_id,
            int(run.data.tags[POSITION_TAG]),
            run.data.tags[BASELINE_TAG],
            json.loads(run.data.tags[IDS_TAG]),
            int(run.data.metrics[f"{PREFIX}rows"]),
            int(run.data.metrics[f"{PREFIX}labelled_rows"]),
        )
        for run in monitor.ledger.search("batch")
        if since is None or run.info.start_time >= since.timestamp() * 1000
    ]
    return sorted(found, key=lambda batch: batch.position)


def current_entries(monitor: Monitor, head: Event, first_position: int) -> dict[int, Entry]:
    """The newest entry of each batch from `first_position` on. Older events are not read."""
    entries: dict[int, Entry] = {}
    for event in monitor.ledger.backwards(head):
        entries = {e.position: e for e in event.entries if e.position >= first_position} | entries
        if len(entries) > head.state.batches - first_position:
            break
    return entries


def download_rows(monitor: Monitor, entry: Entry, folder: Path) -> Path:
    return monitor.run(entry.rows_run).download(entry.rows_path, folder)
