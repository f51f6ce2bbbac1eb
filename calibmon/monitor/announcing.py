"""Showing a committed event in the UI. Every step can be repeated, by any process."""

import math
from collections.abc import Container, Iterable

from calibmon.monitor.aliases import settle_alias
from calibmon.monitor.replay import RECENT_METRICS
from calibmon.monitor.status import status_document
from calibmon.monitor.upgrade import timeline_of
from calibmon.pipeline.publishing import STATUS_TAG, Publication, links_for, publish
from calibmon.reports.document import as_markdown
from calibmon.state.batch import Batch, BatchDetails, FileRef
from calibmon.state.events import Event
from calibmon.store.ledger import Ledger
from calibmon.store.runs import DESCRIPTION, FileContents, Run

STAGED = "batches"  # where an event keeps the new files of each earlier batch that it changes
DESCRIPTION_FILE = "description.md"
_REDRAWN = (*RECENT_METRICS, "accuracy", "auroc", "log_loss", "alarms")
_WITHDRAWN = "**Withdrawn.** This batch counts towards no alarm, chart or correction."


def announce(ledger: Ledger, event: Event) -> None:
    root, state = ledger.root, event.state
    settle_alias(ledger, event)
    with timeline_of(ledger, event) as timeline:
        batches = [timeline.batch(each) for each in sorted({*event.measured, *event.restated})]
        for batch in batches:
            if batch.run_id != event.run_id:
                _update_run(ledger, event, batch)
        points = {each.position: _points(each, each.position in event.measured) for each in batches}
        root.log_series(points, event.time)
        if event.kind == "withdrawal":
            _redraw_charts(root.sibling(event.run_id), timeline.batches(), event.time, None)
        elif state.redrawn_charts and points:
            charts = root.sibling(state.redrawn_charts)
            if not charts.is_deleted():
                _redraw_charts(charts, batches, event.time, event.measured)
    document = status_document(ledger, state)
    root.log_facts({}, {STATUS_TAG: state.status, DESCRIPTION: as_markdown(document)})
    ledger.mark_published(event)


def _points(batch: Batch, with_metrics: bool) -> dict[str, float]:
    """Return a batch's points on the charts. A withdrawn batch's are NaN."""
    metrics = batch.outcome.metrics if with_metrics or batch.withdrawn else {}
    points = {
        name: value for name, value in metrics.items() if not name.endswith(("_low", "_high"))
    }
    points["alarms"] = len(batch.alarms)
    return dict.fromkeys(points, math.nan) if batch.withdrawn else points


def _redraw_charts(
    run: Run, batches: Iterable[Batch], time: int, measured: Container[int] | None
) -> None:
    """Chart the main metrics in a run of their own, since MLflow cannot take a point out of one."""
    series = {}
    for batch in batches:
        if not batch.withdrawn:
            points = _points(batch, measured is None or batch.position in measured)
            series[batch.position] = {name: points[name] for name in _REDRAWN if name in points}
    run.log_series(series, time)


def _update_run(ledger: Ledger, event: Event, batch: Batch) -> None:
    run, tags = ledger.root.sibling(batch.run_id), {STATUS_TAG: batch.status}
    if run.is_deleted():
        return
    if batch.withdrawn:
        earlier = run.params_and_tags()[1].get(DESCRIPTION, "").removeprefix(f"{_WITHDRAWN}\n\n")
        run.log_facts({}, tags | {DESCRIPTION: f"{_WITHDRAWN}\n\n{earlier}"})
    elif batch.position in event.measured:
        provenance = ledger.files.read(batch.details, BatchDetails).provenance
        links = links_for(provenance, ledger.files.baseline(batch.baseline).model)
        with ledger.files.fetched(FileRef(event.run_id, f"{STAGED}/{run.id}")) as folder:
            files: FileContents = {
                path.relative_to(folder).as_posix(): path
                for path in folder.rglob("*")
                if path.is_file() and path.name != DESCRIPTION_FILE
            }
            description = (folder / DESCRIPTION_FILE).read_text(encoding="utf-8")
            publication = Publication(description, batch.outcome.metrics, {}, tags, files, links)
            publish(run, publication, event.time, batch.revision)
    else:
        run.log_facts({}, tags)
