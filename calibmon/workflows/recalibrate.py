"""calibmon recalibrate: find labelled rows, try a correction on them, and record the attempt."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from calibmon.errors import CalibmonError
from calibmon.inputs.sources import Source
from calibmon.reports.artifacts import PAGE
from calibmon.reports.document import as_markdown
from calibmon.scoring.records import read_tables
from calibmon.scratch import scratch
from calibmon.settings import Settings, parse_settings
from calibmon.store import models
from calibmon.store.formats import ROWS_FILE, Event
from calibmon.store.runs import DESCRIPTION, Run, table_tag
from calibmon.store.tracking import connect
from calibmon.workflows.correcting import CalibrationSet, Recalibrated, correct
from calibmon.workflows.history import batch_runs, current_entries, download_rows, parse_since
from calibmon.workflows.monitor import Monitor
from calibmon.workflows.presenting import links_for, now
from calibmon.workflows.provenance import provenance, provenance_of
from calibmon.workflows.reference import make_basis
from calibmon.workflows.scored import score, scorer_for

VERSION_TAG = "calibmon.registered_version"


def recalibrate(given: Mapping[str, Any], data: Path | None) -> Recalibrated:
    settings = parse_settings(given)
    source = None if data is None else Source.of(data)
    with scratch() as folder:
        if settings.monitor is None and (settings.model or settings.scores):
            material = _without_monitor(settings, source, folder)
            begin = partial(Run.start_alone, connect())
        else:
            monitor = Monitor.open(given)
            head = monitor.head()
            settings = monitor.settings(head.state.baselines[-1])
            material = _from_monitor(monitor, head, settings, source, folder)
            begin = partial(monitor.ledger.begin)
        material = replace(material, table=_since(material.table, settings))
        run, shown = begin(kind="recalibration", name="recalibration"), folder / "shown"
        shown.mkdir()
        outcome = correct(material, settings, run, shown, "")
        if outcome.before:
            page = {"Report": run.link(f"/artifacts/{PAGE}")}
            outcome = replace(outcome, document=replace(outcome.document, links=page))
        run.upload(shown)
        links = links_for(outcome.provenance, material.model.ref if material.model else None)
        run.log_inputs(links)
        run.log_metrics(outcome.metrics, now(), links=links)
        tags = {DESCRIPTION: as_markdown(outcome.document), "calibmon.reason": outcome.reason}
        if outcome.registered:
            tags[VERSION_TAG] = f"{outcome.name}/{outcome.version}"
        run.log_facts(outcome.provenance, tags | table_tag(shown))
        run.finish()
    return outcome


def _without_monitor(settings: Settings, source: Source | None, folder: Path) -> CalibrationSet:
    if source is None or settings.target is None:
        raise CalibmonError("Without a monitor, give --data FILE and --target COLUMN.")
    client = connect()
    model = models.load_given(client, settings.model)
    ref, scorer = model.ref if model else None, scorer_for(model, settings)
    rows = score(source, scorer, settings, folder, builds_profile=settings.abstain)
    basis = make_basis(rows, ref, settings)[0] if settings.abstain else None
    return CalibrationSet.of(rows, model, scorer, basis, provenance_of(rows, ref, settings))


def _from_monitor(
    monitor: Monitor, head: Event, settings: Settings, source: Source | None, folder: Path
) -> CalibrationSet:
    baseline_id = head.state.baselines[-1]
    basis, (model, scorer) = monitor.basis(baseline_id), monitor.model(baseline_id)
    if source is not None:
        if settings.target is None:
            raise CalibmonError("Name the column of labels with --target.")
        unprofiled = replace(basis, profile=None)  # a correction needs no novelty scores
        rows = score(source, scorer, settings, folder, unprofiled, optional=("id",))
        facts = provenance_of(rows, basis.baseline.model, settings)
        return CalibrationSet.of(rows, model, scorer, basis, facts)
    paths, name = _stored_rows(monitor, head, settings, folder)
    digest = hashlib.sha256("".join(Source.of(path).digest for path in paths).encode()).hexdigest()
    tables = [
        table.filter(pc.is_valid(table["label"])) for path in paths for table in read_tables(path)
    ]
    shared = [
        column for column in tables[0].column_names if all(column in t.column_names for t in tables)
    ]
    table = pa.concat_tables([each.select(shared) for each in tables], promote_options="permissive")
    for role in ("weight", "cluster", "time"):
        if getattr(settings, role) and role not in shared:
            raise CalibmonError(
                f"The stored rows were watched without `{role}`. Give --data FILE, with that "
                "column."
            )
    facts = provenance(
        name, digest, basis.baseline.output_spec, scorer.device, basis.baseline.model, settings
    )
    return CalibrationSet(
        table, basis.baseline.output_spec, model, scorer, basis.sample, basis.profile, facts
    )


def _stored_rows(
    monitor: Monitor, head: Event, settings: Settings, folder: Path
) -> tuple[list[Path], str]:
    """The labelled batches that the version in use has scored, else its reference."""
    baseline_id = head.state.baselines[-1]
    # With a `time` column, `since` chooses rows; without one, batches by when they were watched.
    batches = batch_runs(monitor, None if settings.time else settings.since)
    chosen = [
        b.position
        for b in batches
        if b.baseline == baseline_id and b.labelled_rows and b.position <= head.state.batches
    ]
    if not chosen and settings.since is not None:
        raise CalibmonError(
            f"No labelled batch was watched since {settings.since}. Give an earlier date."
        )
    if not chosen:
        name = monitor.baseline(baseline_id).data_name
        return [monitor.run(baseline_id).download(ROWS_FILE, folder)], name
    entries = current_entries(monitor, head, chosen[0])
    paths = [
        download_rows(monitor, entries[position], folder / str(position)) for position in chosen
    ]
    first, last = (entries[position].result.batch for position in (chosen[0], chosen[-1]))
    return paths, first if len(chosen) == 1 else f"{len(chosen)} batches, {first} to {last}"


def _since(table: pa.Table, settings: Settings) -> pa.Table:
    since: pd.Timestamp | None = parse_since(settings.since)
    if since is None or "time" not in table.column_names:
        return table
    recent = table.filter(table["time"].to_numpy() >= since.to_datetime64())
    if not len(recent):
        raise CalibmonError(
            f"No labelled row is from {settings.since} or later. Give an earlier date."
        )
    return recent
