"""A history in format 1 -> the catalogue of format 2.

Format 1 kept each batch in the last event that touched it, so every event is read once. Nothing
that it stored is changed: the catalogue goes into an event of its own.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from calibmon.alarms.incidents import AlarmState
from calibmon.monitor.new_files import NewFiles, new_files
from calibmon.monitor.replay import PAGE_BATCHES, write_page
from calibmon.monitor.row_index import REFERENCE, digest_entry, row_entries, with_entries
from calibmon.monitor.timeline import Timeline
from calibmon.scoring.row_keys import RowKeys
from calibmon.scoring.row_times import RowTimes
from calibmon.settings import parse_settings
from calibmon.state.batch import Batch, BatchDetails, FileRef
from calibmon.state.events import Catalogue, Event, Page, PageOfBatches
from calibmon.stats.arrays import Array
from calibmon.stats.options import Options
from calibmon.store import formats, migrations
from calibmon.store.failures import unless_gone
from calibmon.store.ledger import Ledger


@contextmanager
def timeline_of(ledger: Ledger, event: Event) -> Iterator[Timeline]:
    """Open an event's timeline for reading, without storing an upgrade."""
    if event.state.catalogue is not None:
        yield Timeline(ledger.files, event.state.catalogue)
        return
    with new_files(ledger.files, uuid.uuid4().hex) as new:
        yield Timeline(ledger.files, catalogue_of(ledger, event, new))


def catalogue_of(ledger: Ledger, head: Event, new: NewFiles) -> Catalogue:
    """Gather the batches in their order of arrival, which their alarms rest on."""
    entries: dict[int, Any] = {}
    ages: dict[int, tuple[int, int]] = {}
    index: list[Array] = []
    standings, first_position = {}, 1
    for event in ledger.as_written(head):
        # The order of events follows from their batches, and among those of labels from the clock.
        age = event["state"]["batches"], event["time"] * (event["kind"] == "labels")
        for entry in event["entries"]:
            if age > ages.get(entry["position"], (0, 0)):
                entries[entry["position"]], ages[entry["position"]] = entry, age
        if event["kind"] == "batch":
            index.append(digest_entry(event["key"], event["entries"][0]["position"]))
        if event["run_id"] == head.run_id:
            standings = event["state"]["standings"]
        if event["run_id"] == head.state.reference_id:
            first_position = event["state"]["batches"] + 1
    by_baseline: dict[str, list[Batch]] = {}
    order = Timeline(new.stored, Catalogue()).last_order
    for position in sorted(entries):
        batch, rows = _batch(entries[position], new)
        order = order if batch.time is None else max(order, batch.time)
        by_baseline.setdefault(batch.baseline, []).append(replace(batch, order=order))
        index += rows
    return Catalogue(
        timelines={
            baseline: _pages(batches, entries, standings[baseline], new)
            for baseline, batches in by_baseline.items()
        },
        index=with_entries((), index, new),
        reference_index=with_entries((), _reference_entries(ledger, head), new, "reference-index"),
        last_position=head.state.batches,
        first_position=first_position,
    )


def _batch(entry: Any, new: NewFiles) -> tuple[Batch, list[Array]]:
    """Return a batch, and the index entries of its rows."""
    details = formats.from_stored(migrations.details_from_1(entry), BatchDetails)
    # Format 1 measured nothing at a threshold, so later labels take the monitor's.
    stored = Options.of(parse_settings(new.stored.baseline(entry["baseline"]).settings))
    options = replace(details.options, threshold=stored.threshold, costs=stored.costs)
    details = replace(details, options=options)
    file = new.add(new.shared(f"details-{entry['position']}.json"), details)
    fields = {"batches": [migrations.batch_from_1(entry, vars(file))]}
    (batch,) = formats.from_stored(fields, PageOfBatches).batches
    with unless_gone(), new.stored.fetched(batch.records) as path:
        spec = new.stored.baseline(batch.baseline).output_spec
        times = RowTimes.read(path, spec)
        dated = times or RowTimes.at(batch.watched, batch.unlabelled_rows, batch.unlabelled_rows)
        gap = dated.first_gap_after(None)
        batch = replace(
            batch, time=times.median if times else None, first_gap=gap, unsettled_since=gap
        )
        return batch, [row_entries(RowKeys.read(path, spec), batch.position)]
    return batch, []


def _pages(
    batches: list[Batch], entries: dict[int, Any], last: Any, new: NewFiles
) -> tuple[Page, ...]:
    pages = []
    for start in range(0, len(batches), PAGE_BATCHES):
        following = batches[start + PAGE_BATCHES : start + PAGE_BATCHES + 1]
        standing = entries[following[0].position]["standing_before"] if following else last
        after = formats.from_stored(migrations.checkpoint_from_1(standing), AlarmState)
        pages.append(write_page(new, batches[start : start + PAGE_BATCHES], after))
    return tuple(pages)


def _reference_entries(ledger: Ledger, head: Event) -> list[Array]:
    run_id = head.state.reference_id
    spec = ledger.files.baseline(run_id).output_spec
    with ledger.files.fetched(FileRef(run_id, formats.ROWS_FILE)) as path:
        rows = row_entries(RowKeys.read(path, spec), REFERENCE)
    return [rows, digest_entry(ledger.root.sibling(run_id).param("data_digest"), REFERENCE)]
