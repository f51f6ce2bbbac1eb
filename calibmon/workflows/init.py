"""calibmon init: measure the reference, and make it a monitor's baseline."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from calibmon.errors import CalibmonError
from calibmon.inputs.sources import Source
from calibmon.reports.artifacts import write_finding
from calibmon.reports.wording import BatchReport
from calibmon.scratch import scratch
from calibmon.settings import FIELDS, PER_CALL, Settings, parse_settings
from calibmon.store import models
from calibmon.store.basis import Basis
from calibmon.store.formats import Event, Result, State
from calibmon.store.ledger import Ledger
from calibmon.store.runs import Run
from calibmon.store.tracking import connect
from calibmon.workflows.monitor import Change, Monitor
from calibmon.workflows.presenting import log_finding, now, result_of
from calibmon.workflows.reference import make_basis
from calibmon.workflows.scored import score, scorer_for


def init(given: Mapping[str, Any], replacing: bool = False) -> tuple[str, Result]:
    """The monitor's name and the reference's result. The same call twice changes nothing."""
    settings = parse_settings(given)
    if not (settings.model or settings.scores):
        raise CalibmonError("Give --model URI, or --scores COLUMN for scores saved with the rows.")
    if settings.reference is None:
        raise CalibmonError("Give --reference FILE: rows that the model was not trained on.")
    source, client = Source.of(settings.reference, "the reference"), connect()
    model = models.load_given(client, settings.model)
    ref = model.ref if model else None
    name = settings.name or settings.monitor or (ref and (ref.name or ref.logged_name))
    if not name:
        raise CalibmonError("Give the monitor a name with --name.")
    with scratch() as folder:
        rows = score(source, scorer_for(model, settings), settings, folder, builds_profile=True)
        basis, finding = make_basis(rows, ref, settings)
        basis = replace(basis, baseline=replace(basis.baseline, settings=_lasting(settings)))
        finding = replace(finding, notes=finding.notes + _notes(name, basis, finding))
        pictures, started = write_finding(folder, finding, settings.plots), now()
        basis.save(folder)
        identity = json.dumps(
            [ref and ref.uuid, source.digest, basis.baseline.settings], sort_keys=True
        )
        key = hashlib.sha256(identity.encode()).hexdigest()
        monitor = Monitor(Ledger.create(client, name), {})

        def needless(head: Event | None) -> Event | None:
            if head is None:
                return None
            current = monitor.ledger.read(head.state.baselines[-1 if replacing else 0])
            if current.key == key:
                return current
            if not replacing:
                raise CalibmonError(
                    f"The monitor {name!r} exists, with another model, reference or settings. "
                    "Choose another --name, or add --replace to start it afresh; its history is "
                    "kept."
                )
            return None

        def prepare(state: State, run: Run) -> Change:
            log_finding(run, folder, finding, (), pictures, ref, started)
            return Change(replace(state, baselines=(run.id,)), result=result_of(finding, (), run))

        result = monitor.append(
            "reference", f"reference: {source.name}", key, needless, prepare
        ).result
    assert result is not None
    return name, result


def _notes(name: str, basis: Basis, finding: BatchReport) -> list[str]:
    notes, diagnosis = [], finding.report.diagnosis
    if diagnosis is not None and diagnosis.is_fault:
        notes.append(
            "The model is miscalibrated from the start. An alarm will mean that it has become "
            "worse."
        )
    if diagnosis is None and "target" not in basis.baseline.settings:
        notes.append(
            "There will be no calibration alarm, because no labels were named. If the reference "
            "has them, repeat this with --target COLUMN --replace."
        )
    elif not basis.baseline.rules.calibration:
        notes.append(
            "There will be no calibration alarm: that needs 10 labelled rows of each outcome in "
            "the reference."
        )
    if basis.baseline.columns:
        notes.append(
            f"The monitor {name!r} stores a sample of {len(basis.sample.scores):,} reference rows, "
            "with their features, in MLflow."
        )
    return notes


def _lasting(settings: Settings) -> dict[str, Any]:
    """Those that a monitor stores: nothing about this machine or this file, and no credential."""
    values = {name: getattr(settings, name) for name in FIELDS if name not in PER_CALL}
    return {name: value for name, value in values.items() if value != FIELDS[name].default}
