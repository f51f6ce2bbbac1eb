"""calibmon promote and calibmon rollback: the only places where a user's alias is moved."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from mlflow.entities.model_registry import ModelVersion

from calibmon.errors import Refused
from calibmon.inputs.sources import Source
from calibmon.reports.artifacts import write_finding
from calibmon.reports.wording import BatchReport
from calibmon.scoring.records import Records, read_tables, write_tables
from calibmon.scratch import scratch
from calibmon.serving.model import read_correction
from calibmon.store import models, registry
from calibmon.store.formats import HELD_OUT_FILE, ROWS_FILE, Event, ModelRef, Promotion, State
from calibmon.store.runs import DESCRIPTION, Run
from calibmon.workflows.monitor import Change, Monitor
from calibmon.workflows.presenting import log_finding, now
from calibmon.workflows.provenance import provenance, with_counts
from calibmon.workflows.reference import measure_reference

_PROMOTED, _ROLLED_BACK, _REPLACED = (
    "calibmon.promoted",
    "calibmon.rolled_back",
    "calibmon.replaced",
)


@dataclass(frozen=True)
class Moved:
    name: str
    alias: str
    version: str | None  # where the alias points now
    previous_version: str | None
    model: str  # what the monitor watches now
    run_id: str

    def __str__(self) -> str:
        alias = f"points at version {self.version}" if self.version else "is removed"
        return (
            f"The alias {self.alias!r} of {self.name!r} {alias}, and the monitor watches "
            f"{self.model}."
        )


def promote(monitor: Monitor, version: str | None = None) -> Moved:
    """The new baseline is the held-out rows that judged the version, under its correction."""
    start = monitor.head().state.baselines
    basis, settings = monitor.basis(start[-1]), monitor.settings(start[-1])
    old, client = basis.baseline, monitor.client
    candidate = _candidate(monitor, old.model, settings.name, version)
    name, number = candidate.name, str(candidate.version)
    model = models.load(client, ModelRef(f"models:/{name}/{number}", name, number))
    assert model.wrapper is not None
    correction = replace(
        read_correction(model.wrapper)[0], classes=old.output_spec.score_spec.classes
    )
    output_spec = replace(old.output_spec, correction=correction)
    promotion = Promotion(settings.alias, _holder_before(monitor, candidate, settings.alias))
    with scratch() as folder, scratch() as download:
        source = "/".join(filter(None, [candidate.tags.get(registry.FOLDER_TAG), HELD_OUT_FILE]))
        held_out = monitor.run(candidate.tags[registry.RUN_TAG]).download(source, download)
        tables = read_tables(held_out)
        write_tables(
            folder / ROWS_FILE,
            (t.select([c for c in t.column_names if c != "novelty"]) for t in tables),
        )
        records = Records(folder / ROWS_FILE, output_spec)
        report, reference, rules = measure_reference(records, settings)
        data_name = f"the held-out rows of version {number}"
        baseline = replace(
            old,
            model=model.ref,
            output_spec=output_spec,
            reference=reference,
            data_name=data_name,
            promotion=promotion,
            rules=replace(rules, ood=old.rules.ood),  # novelty stays as it was
        )
        facts = provenance(
            data_name, Source.of(held_out).digest, output_spec, records.device, model.ref, settings
        )
        finding = BatchReport(data_name, report, with_counts(facts, report))
        pictures, started = write_finding(folder, finding, settings.plots), now()
        replace(basis, baseline=baseline).save(folder)

        def prepare(state: State, run: Run) -> Change:
            _require_unchanged(state, start)
            log_finding(run, folder, finding, (), pictures, model.ref, started)
            _record(monitor, name, number, _PROMOTED, promotion.alias, promotion.version_before)
            if promotion.version_before not in (None, number):
                _record(monitor, name, promotion.version_before, _REPLACED, promotion.alias, number)
            registry.move_alias(client, name, promotion.alias, number)
            return Change(replace(state, baselines=(*state.baselines, run.id)))

        event: Event = monitor.append(
            "promotion", f"promotion: version {number}", start[-1], lambda _: None, prepare
        )
    return Moved(
        name, promotion.alias, number, promotion.version_before, str(model.ref), event.run_id
    )


def rollback(monitor: Monitor) -> Moved:
    """Back to the alias, baseline and alarms that stood before the last promotion."""
    last, was_published = monitor.ledger.head()
    start = monitor.head().state.baselines
    if last is not None and last.kind == "rollback" and not was_published:
        # This call is most likely its retry, which must not undo a second promotion.
        raise Refused("The last rollback was cut short, and is now complete. See calibmon status.")
    baseline = monitor.baseline(start[-1])
    promotion, ref = baseline.promotion, baseline.model
    if promotion is None or ref is None or ref.name is None or ref.version is None:
        raise Refused("There is no promotion to undo.")
    name, number, alias, before = ref.name, ref.version, promotion.alias, promotion.version_before
    holder = _holder(monitor, name, alias)
    if holder not in (number, before):  # `before` means that an earlier attempt got this far
        raise Refused(
            f"The alias {alias!r} has been moved since the promotion, and calibmon leaves it "
            f"alone. Point it at version {number} again if the rollback is still wanted."
        )
    if before is not None and not registry.has_version(monitor.client, name, before):
        raise Refused(
            f"Version {before} of {name!r} has been deleted, so there is nothing to go back to."
        )
    restored = str(monitor.baseline(start[-2]).model)

    def prepare(state: State, run: Run) -> Change:
        _require_unchanged(state, start)
        _record(monitor, name, number, _ROLLED_BACK, alias, before)
        if before is not None:
            _record(monitor, name, before, "calibmon.restored", alias, number)
        registry.move_alias(monitor.client, name, alias, before)
        run.log_facts(
            {"model": restored}, {DESCRIPTION: f"Undid the promotion of version {number}."}
        )
        return Change(replace(state, baselines=state.baselines[:-1]))

    event: Event = monitor.append(
        "rollback", f"rollback: version {number}", start[-1], lambda _: None, prepare
    )
    return Moved(name, alias, before, number, restored, event.run_id)


def _candidate(
    monitor: Monitor, current: ModelRef | None, asked_name: str | None, number: str | None
) -> ModelVersion:
    if current is None:
        raise Refused("This monitor reads saved scores, so it has no version to promote.")
    name = asked_name or current.name or current.logged_name or ""
    if number is None:
        number = _holder(monitor, name, registry.ALIAS)
    if number is None or not registry.has_version(monitor.client, name, number):
        raise Refused(f"{name!r} has no such calibrated version. Run calibmon recalibrate first.")
    found = monitor.client.get_model_version(name, number)
    if found.tags.get(registry.FAMILY_TAG) != current.family:
        raise Refused(
            f"Version {number} of {name!r} is not calibmon's correction of {current}. "
            "Run calibmon recalibrate, or name a version with --version."
        )
    if (name, number) == (current.name, current.version):
        raise Refused(f"The monitor already watches version {number} of {name!r}.")
    return found


def _holder(monitor: Monitor, name: str, alias: str) -> str | None:
    found = registry.version_at(monitor.client, name, alias)
    return None if found is None else str(found.version)


def _holder_before(monitor: Monitor, candidate: ModelVersion, alias: str) -> str | None:
    """If the alias is there already, a promotion was cut short, and its record says from where."""
    holder = _holder(monitor, candidate.name, alias)
    record = json.loads(candidate.tags.get(_PROMOTED, "{}"))
    return (
        record["other_version"]
        if holder == str(candidate.version) and record.get("alias") == alias
        else holder
    )


def _record(
    monitor: Monitor, name: str, version: str | None, tag: str, alias: str, other: str | None
) -> None:
    when = datetime.now(UTC).isoformat(timespec="seconds")
    record = {"time": when, "alias": alias, "other_version": other, "monitor": monitor.ledger.name}
    monitor.client.set_model_version_tag(name, version, tag, json.dumps(record))


def _require_unchanged(state: State, baselines: tuple[str, ...]) -> None:
    if state.baselines != baselines:
        raise Refused(
            "Another process has just changed the monitor's model. Look at calibmon status."
        )
