"""Showing a committed event in the UI. Every step can be repeated, by any process."""

from collections.abc import Callable

from calibmon.reports.document import as_markdown
from calibmon.scratch import scratch
from calibmon.store.formats import Baseline, Entry, Event
from calibmon.store.ledger import Ledger
from calibmon.store.runs import DESCRIPTION, Run, table_tag
from calibmon.workflows.presenting import STATUS_TAG, links_for
from calibmon.workflows.status import status_document

STAGED = "batches"  # where a labels event keeps each batch's new files
DESCRIPTION_FILE = "description.md"


def publish(ledger: Ledger, event: Event, baseline_of: Callable[[str], Baseline]) -> None:
    for entry in event.entries:
        remeasured = event.kind == "batch" or entry.rows_run == event.run_id
        if event.kind == "labels":
            _update_batch(ledger.root, event, entry, baseline_of(entry.baseline), remeasured)
        charted = {
            k: v for k, v in entry.result.metrics.items() if not k.endswith(("_low", "_high"))
        }
        charted = (charted if remeasured else {}) | {"alarms": len(entry.result.alarms)}
        ledger.root.log_metrics(charted, event.time, entry.position)
    document = status_document(ledger, event.state, baseline_of(event.state.baselines[-1]))
    ledger.root.log_facts(
        {}, {DESCRIPTION: as_markdown(document), STATUS_TAG: "alarm" if document.alarms else "ok"}
    )
    ledger.mark_published(event)


def _update_batch(
    root: Run, event: Event, entry: Entry, baseline: Baseline, remeasured: bool
) -> None:
    run, tags = root.sibling(entry.result.run_id), {STATUS_TAG: entry.result.status}
    if run.client.get_run(run.id).info.lifecycle_stage != "active":  # the user deleted it
        return
    if remeasured:
        with scratch() as temporary:
            folder = root.sibling(event.run_id).download(f"{STAGED}/{run.id}", temporary)
            tags |= table_tag(folder) | {
                DESCRIPTION: (folder / DESCRIPTION_FILE).read_text(encoding="utf-8")
            }
            (folder / DESCRIPTION_FILE).unlink()
            run.upload(folder)
        run.log_metrics(
            entry.result.metrics,
            event.time,
            entry.revision,
            links_for(entry.provenance, baseline.model),
        )
    run.log_facts({}, tags)
