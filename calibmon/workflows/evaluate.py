"""What the evaluators do inside the run of an `mlflow.evaluate` call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from calibmon.errors import CalibmonError
from calibmon.inputs.cells import trimmed
from calibmon.inputs.sources import Source
from calibmon.reports.artifacts import write_finding, write_page
from calibmon.reports.document import as_markdown
from calibmon.reports.wording import describe
from calibmon.settings import Settings, parse_settings
from calibmon.store import models
from calibmon.store.basis import Basis
from calibmon.store.models import LoadedModel
from calibmon.store.runs import Links, Run, add_to_foreign_run, foreign_folder
from calibmon.workflows.assessing import assess_alone
from calibmon.workflows.correcting import CalibrationSet, correct
from calibmon.workflows.monitor import Monitor
from calibmon.workflows.presenting import add_evidently, now
from calibmon.workflows.reference import make_basis, passing_basis
from calibmon.workflows.scored import score, scorer_for

_RECALIBRATION = "recalibration"


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    folder: str  # of the run's artifacts
    refusal: str | None


def evaluate(
    run: Run,
    pyfunc: Any,
    frame: pd.DataFrame,
    given: Mapping[str, Any],
    links: Links | None,
    name: str,
    folder: Path,
) -> Evaluation:
    """The logged files stay in `folder`. `links` is None where MLflow logs the metrics itself."""
    settings = parse_settings(given)
    model = None if pyfunc is None else models.adopt(run.client, pyfunc)
    ref, basis = model.ref if model else None, None
    if settings.monitor is not None:
        settings, basis = _of_monitor(given, model, frame)
    scorer = scorer_for(model, settings)
    source = Source(frame, name)
    if basis is None and settings.reference is not None:
        labels = _labels_in(frame, settings)
        basis = passing_basis(scorer, ref, settings, other_labels=labels, like=source)
    own_profile = settings.register and settings.abstain and basis is None
    rows = score(
        source, scorer, settings, folder, basis, builds_profile=own_profile, optional=("target",)
    )
    finding, alarms = assess_alone(rows, basis, ref, settings)
    document = describe(finding, alarms)
    write_page(folder, document, write_finding(folder, finding, settings.plots))
    metrics, facts = finding.report.metrics, dict(finding.provenance)
    description, under, refusal = as_markdown(document), foreign_folder(run), None
    if basis is not None:
        add_evidently(folder, rows.output.sample, basis, alarms, settings)
        metrics["alarms"] = len(alarms)
    if settings.register:
        basis = make_basis(rows, ref, settings)[0] if own_profile else basis
        material = CalibrationSet.of(rows, model, scorer, basis, finding.provenance)
        outcome = correct(
            material, settings, run, folder / _RECALIBRATION, f"{under}/{_RECALIBRATION}"
        )
        metrics |= outcome.metrics | {"registered": int(outcome.registered)}
        description += "\n\n" + as_markdown(outcome.document)
        facts |= {
            "split": outcome.provenance["split"],
            "reason": outcome.reason,
            "method": outcome.method,
        }
        if outcome.registered:
            facts["registered_version"] = f"{outcome.name}/{outcome.version}"
        else:
            refusal = outcome.reason
    add_to_foreign_run(run, folder, under, facts, description, finding.report.undefined)
    if links is not None:
        links = replace(links, model_id=ref.model_id if ref else None)
        run.log_inputs(Links(links.model_id))
        run.log_metrics(metrics, now(), links=links)
    return Evaluation(metrics, under, refusal)


def _of_monitor(
    given: Mapping[str, Any], model: LoadedModel | None, frame: pd.DataFrame
) -> tuple[Settings, Basis]:
    """The monitor lends its reference; its history stays as it is."""
    monitor = Monitor.open({name: value for name, value in given.items() if name != "scores"})
    baseline_id = monitor.head().state.baselines[-1]
    basis = monitor.basis(baseline_id)
    watched = basis.baseline.model
    if (watched and watched.uuid) != (model and model.ref.uuid):
        raise CalibmonError(
            f"The monitor {monitor.ledger.name!r} watches {watched or 'saved scores'}, so its "
            "reference says nothing about these scores. Give `reference` instead of `monitor`."
        )
    settings = monitor.settings(baseline_id)
    # The monitor's ids, times and slices need not be in this frame.
    absent: dict[str, Any] = {
        r: None
        for r in ("id", "time", "target")
        if r not in given and getattr(settings, r) not in frame
    }
    slices = (
        settings.slice
        if "slice" in given
        else tuple(name for name in settings.slice if name in frame)
    )
    scores = parse_settings(given).scores or settings.scores
    return replace(settings, slice=slices, scores=scores, **absent), basis


def _labels_in(frame: pd.DataFrame, settings: Settings) -> frozenset[str]:
    if settings.target not in frame:
        return frozenset()
    return frozenset(trimmed(frame[settings.target].drop_duplicates()).dropna())
