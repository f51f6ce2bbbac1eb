"""Promoting and rolling back: the only places where a user's alias is moved."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from calibmon.clock import now
from calibmon.errors import Refused
from calibmon.inputs.sources import Source
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.pipeline.baselines import measure_reference
from calibmon.pipeline.provenance import provenance, with_measurement
from calibmon.pipeline.publishing import Publication, batch_publication, publish
from calibmon.pipeline.trusting import Trust
from calibmon.reports.document import Document
from calibmon.reports.wording import BatchReport
from calibmon.results import AliasMove
from calibmon.scoring.records import Records, read_tables, write_tables
from calibmon.scratch import scratch
from calibmon.serving.model import read_correction
from calibmon.state.baseline import LoadedBaseline, ModelRef, Promotion
from calibmon.state.batch import FileRef
from calibmon.state.events import Event
from calibmon.store import models, registry
from calibmon.store.files import baseline_files
from calibmon.store.formats import HELD_OUT_FILE
from calibmon.store.registry import Version

_PROMOTED = "calibmon.promoted"
_REPLACED = "calibmon.replaced"
_ROLLED_BACK = "calibmon.rolled_back"
_RESTORED = "calibmon.restored"
_NOVELTY = ("novelty", "reach")


def promote(monitor: OpenMonitor, version: str | None) -> AliasMove:
    start = monitor.head().state
    settings, current = (
        monitor.settings(start.baseline_id),
        monitor.baseline(start.baseline_id).model,
    )
    candidate, alias = _candidate(monitor, current, settings.name, version), settings.alias
    name, number, before = (
        candidate.name,
        candidate.number,
        _holder_before(monitor, candidate, alias),
    )
    with scratch() as folder:
        loaded, batch = _baseline_of(
            monitor, start.baseline_id, candidate, Promotion(alias, before), folder
        )
        files, model = baseline_files(loaded, folder), loaded.baseline.model
        while True:
            head = _unchanged_head(monitor, start.baselines)
            with monitor.draft(
                head, "promotion", f"promotion: version {number}", start.baseline_id
            ) as draft:
                publication, _ = batch_publication(batch, (), model, settings.plots, draft.run)
                publish(draft.run, publication.with_files(files), now())
                _record(monitor, name, number, _PROMOTED, alias, before)
                if before is not None and before != number:
                    _record(monitor, name, before, _REPLACED, alias, number)
                registry.move_alias(monitor.client, name, alias, number)
                draft.commit(replace(head.state, baselines=(*start.baselines, draft.run.id)))
            if draft.event is not None:
                return _moved(name, alias, number, before, str(model), draft.run.id)


def rollback(monitor: OpenMonitor) -> AliasMove:
    """Go back to the alias, baseline and alarms that stood before the last promotion."""
    last, was_announced = monitor.ledger.head()
    start = monitor.head().state
    if last is not None and last.kind == "rollback" and not was_announced:
        # This call is most likely its retry, which must not undo a second promotion.
        raise Refused("The last rollback was cut short, and is now complete. See calibmon status.")
    baseline = monitor.baseline(start.baseline_id)
    promotion, ref = baseline.promotion, baseline.model
    if promotion is None or ref is None or ref.name is None or ref.version is None:
        raise Refused("There is no promotion to undo.")
    name, number, alias, before = ref.name, ref.version, promotion.alias, promotion.version_before
    # An alias that is at `before` means that an earlier attempt got this far.
    if registry.number_at(monitor.client, name, alias) not in (number, before):
        raise Refused(
            f"The alias {alias!r} has been moved since the promotion, and calibmon leaves it "
            f"alone. Point it at version {number} again if the rollback is still wanted."
        )
    if before is not None and registry.version_numbered(monitor.client, name, before) is None:
        raise Refused(
            f"Version {before} of {name!r} has been deleted, so there is nothing to go back to."
        )
    baselines = start.baselines[:-1]
    restored = str(monitor.baseline(replace(start, baselines=baselines).baseline_id).model)
    while True:
        head = _unchanged_head(monitor, start.baselines)
        with monitor.draft(
            head, "rollback", f"rollback: version {number}", start.baseline_id
        ) as draft:
            _record(monitor, name, number, _ROLLED_BACK, alias, before)
            if before is not None:
                _record(monitor, name, before, _RESTORED, alias, number)
            registry.move_alias(monitor.client, name, alias, before)
            told = Publication(
                f"Undid the promotion of version {number}.", params={"model": restored}
            )
            publish(draft.run, told, now())
            draft.commit(replace(head.state, baselines=baselines))
        if draft.event is not None:
            return _moved(name, alias, before, number, restored, draft.run.id)


def _baseline_of(
    monitor: OpenMonitor, baseline_id: str, version: Version, promotion: Promotion, folder: Path
) -> tuple[LoadedBaseline, BatchReport]:
    """Build a baseline of the held-out rows that judged a version, under its correction."""
    loaded, settings = monitor.loaded_baseline(baseline_id), monitor.settings(baseline_id)
    old, name, number = loaded.baseline, version.name, version.number
    model = models.load(monitor.client, ModelRef(f"models:/{name}/{number}", name, number))
    assert model.wrapper is not None
    classes = old.output_spec.score_spec.classes
    correction = replace(read_correction(model.wrapper)[0], classes=classes)
    records = Records(folder / "rows.parquet", replace(old.output_spec, correction=correction))
    stored = "/".join(filter(None, [version.tags.get(registry.FOLDER_TAG), HELD_OUT_FILE]))
    with monitor.files.fetched(FileRef(version.tags[registry.RUN_TAG], stored)) as held_out:
        digest, tables = Source.of(held_out).digest, read_tables(held_out)
        write_tables(
            records.path,
            (t.select([c for c in t.column_names if c not in _NOVELTY]) for t in tables),
        )
    report, reference, rules, _ = measure_reference(records, Trust("trust"), settings)
    # A correction leaves novelty as it was.
    periods = rules.periods | {k: own for k, own in old.rules.periods.items() if k == "ood"}
    data_name = f"the held-out rows of version {number}"
    baseline = replace(
        old,
        model=model.ref,
        output_spec=records.output_spec,
        reference=reference,
        data_name=data_name,
        promotion=promotion,
        rules=replace(rules, ood=old.rules.ood, periods=periods, inputs=old.rules.inputs),
    )
    facts = provenance(data_name, digest, records.output_spec, records.device, model.ref, settings)
    return (
        replace(loaded, baseline=baseline, fetch_records=lambda: records.path),
        BatchReport(data_name, report, with_measurement(facts, report)),
    )


def _candidate(
    monitor: OpenMonitor, current: ModelRef | None, asked_name: str | None, number: str | None
) -> Version:
    if current is None:
        raise Refused("This monitor reads saved scores, so it has no version to promote.")
    name = asked_name or current.name or current.logged_name or ""
    if number is None:
        found = registry.version_at(monitor.client, name, registry.ALIAS)
    else:
        found = registry.version_numbered(monitor.client, name, number)
    if found is None:
        raise Refused(f"{name!r} has no such calibrated version. Run calibmon recalibrate first.")
    if found.tags.get(registry.FAMILY_TAG) != current.family:
        raise Refused(
            f"Version {found.number} of {name!r} is not calibmon's correction of {current}. "
            "Run calibmon recalibrate, or name a version with --version."
        )
    if (name, found.number) == (current.name, current.version):
        raise Refused(f"The monitor already watches version {found.number} of {name!r}.")
    return found


def _holder_before(monitor: OpenMonitor, candidate: Version, alias: str) -> str | None:
    """Return where the alias points, or where it did before a promotion that was cut short."""
    holder = registry.number_at(monitor.client, candidate.name, alias)
    record = json.loads(candidate.tags.get(_PROMOTED, "{}"))
    was_cut_short = holder == candidate.number and record.get("alias") == alias
    return record["other_version"] if was_cut_short else holder


def _record(
    monitor: OpenMonitor, name: str, version: str, tag: str, alias: str, other: str | None
) -> None:
    when = datetime.now(UTC).isoformat(timespec="seconds")
    record = {"time": when, "alias": alias, "other_version": other, "monitor": monitor.ledger.name}
    registry.tag_version(monitor.client, name, version, tag, json.dumps(record))


def _unchanged_head(monitor: OpenMonitor, baselines: tuple[str, ...]) -> Event:
    if (head := monitor.head_for_writing()).state.baselines != baselines:
        raise Refused(
            "Another process has just changed the monitor's model. Look at calibmon status."
        )
    return head


def _moved(
    name: str, alias: str, version: str | None, previous: str | None, model: str, run_id: str
) -> AliasMove:
    where = f"points at version {version}" if version else "is removed"
    told = Document(f"The alias {alias!r} of {name!r} {where}, and the monitor watches {model}.")
    return AliasMove(name, alias, version, previous, model, run_id, describe=lambda: told)
