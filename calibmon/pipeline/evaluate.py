"""What the evaluators do inside the run of an `mlflow.evaluate` call."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from calibmon.alarms.advice import broken_input
from calibmon.clock import now
from calibmon.inputs.batches import expected_names
from calibmon.inputs.cells import trimmed
from calibmon.inputs.columns import InputSchema
from calibmon.inputs.sources import Source
from calibmon.pipeline.baselines import baseline_for_one_call, build_baseline
from calibmon.pipeline.correcting import CalibrationSet, correct
from calibmon.pipeline.measuring import measure_alone
from calibmon.pipeline.publishing import (
    FIRST_FOLDER,
    Publication,
    batch_publication,
    evidently_files,
    next_evaluation_folder,
    publish_beside,
)
from calibmon.pipeline.scoring import score, scorer_for
from calibmon.results import Recalibration
from calibmon.scratch import scratch
from calibmon.settings import Settings
from calibmon.state.baseline import LoadedBaseline
from calibmon.store.formats import ROWS_FILE
from calibmon.store.models import LoadedModel
from calibmon.store.runs import Links, Run

_RECALIBRATION = "recalibration"


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    folder: str  # of the run's artifacts
    shown: dict[str, bytes]  # the plots, pages and tables in it
    refusal: str | None


def evaluate(
    run: Run,
    model: LoadedModel | None,
    source: Source,
    settings: Settings,
    against: LoadedBaseline | None,
    links: Links | None,
) -> Evaluation:
    """Measure a frame, and log the result. `links` is None where MLflow logs the metrics itself."""
    if settings.segments and model is None and against is None and not settings.features:
        settings = replace(settings, features=_other_columns(source.data, settings))
    ref, scorer = model.ref if model else None, scorer_for(model, settings)
    under, refusal = next_evaluation_folder(run), None
    with scratch() as folder:
        if against is None and settings.reference is not None:
            labels = _labels_in(source.data, settings)
            against = baseline_for_one_call(
                scorer, ref, settings, folder, other_labels=labels, like=source
            )
        own_profile = settings.register and settings.abstain and against is None
        path = folder / "rows.parquet"
        rows = score(
            source,
            scorer,
            settings,
            path,
            against,
            builds_profile=own_profile,
            optional=("target",),
        )
        batch, alarms = measure_alone(rows, against, ref, settings)
        publication = batch_publication(batch, alarms, ref, settings.plots)[0].with_files(
            evidently_files(rows.output.sample, against, alarms, settings) | {ROWS_FILE: path}
        )
        if against is not None:
            publication = replace(
                publication, metrics={**publication.metrics, "alarms": len(alarms)}
            )
        if settings.register:
            against = build_baseline(rows, scorer, ref, settings)[0] if own_profile else against
            chosen = CalibrationSet.of(
                rows, model, scorer, against.profile if against else None, settings
            )
            chosen = replace(chosen, provenance=batch.provenance, broken=broken_input(alarms))
            result, more = correct(
                chosen.since(settings.since), settings, run, f"{under}/{_RECALIBRATION}"
            )
            publication = _with_recalibration(publication, result, more)
            refusal = None if result.registered else result.reason
        # Where MLflow logs the metrics itself, it does so at step 0 however often it is called.
        logged = publication if under != FIRST_FOLDER else replace(publication, metrics={})
        if links is not None:
            logged = replace(publication, links=replace(links, model_id=publication.links.model_id))
        publish_beside(run, logged, under, batch.report.undefined, now())
    shown = {name: own for name, own in publication.files.items() if isinstance(own, bytes)}
    return Evaluation(dict(publication.metrics), under, shown, refusal)


def _with_recalibration(first: Publication, result: Recalibration, own: Publication) -> Publication:
    params = {"split": own.params["split"], "reason": result.reason, "method": result.method}
    if result.registered:
        params["registered_version"] = f"{result.name}/{result.version}"
    return replace(
        first,
        description=f"{first.description}\n\n{own.description}",
        metrics={**first.metrics, **own.metrics, "registered": int(result.registered)},
        params={**first.params, **params},
    ).with_files({f"{_RECALIBRATION}/{name}": content for name, content in own.files.items()})


def _other_columns(frame: pd.DataFrame | Path, settings: Settings) -> tuple[str, ...]:
    """Return the columns beside saved scores that have no role, which a rule may then name."""
    taken = expected_names(InputSchema(), replace(settings, slice=()), settings.scores)
    return () if isinstance(frame, Path) else tuple(str(n) for n in frame if n not in taken)


def _labels_in(frame: pd.DataFrame | Path, settings: Settings) -> frozenset[str]:
    if isinstance(frame, Path) or settings.target not in frame:
        return frozenset()
    return frozenset(trimmed(frame[settings.target].drop_duplicates()).dropna())
