"""Labelled rows -> a correction and, if it proves itself, a registered version."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibmon.alarms.alarm import Alarm
from calibmon.clock import now, parse_since
from calibmon.errors import CalibmonError, Refused
from calibmon.inputs.sources import Source
from calibmon.pipeline.baselines import build_baseline
from calibmon.pipeline.measuring import terms_now
from calibmon.pipeline.provenance import provenance_of, with_measurement
from calibmon.pipeline.publishing import Publication, links_for, publish, with_report_link
from calibmon.pipeline.scoring import ScoredRows, score, scorer_for
from calibmon.pipeline.trusting import LabelledPart, rows_to_learn_from
from calibmon.recalibration.judging import HoldoutEvaluation, try_correction
from calibmon.reports.artifacts import evaluation_files
from calibmon.reports.document import Document, as_markdown
from calibmon.reports.recalibration_wording import describe_evaluation
from calibmon.results import Recalibration
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.records import (
    read_tables,
    uncorrected_predictions,
    with_ids_as_clusters,
    write_tables,
)
from calibmon.scoring.sample import Sample
from calibmon.scoring.scorer import Scorer
from calibmon.scratch import scratch
from calibmon.serving.novelty import Profile
from calibmon.settings import Settings
from calibmon.stats.arrays import Array, device_for_sums
from calibmon.stats.classes import UNLABELLED
from calibmon.store import models, registry
from calibmon.store.formats import HELD_OUT_FILE
from calibmon.store.models import LoadedModel
from calibmon.store.packaging import save_corrected
from calibmon.store.rehearsal import rehearse
from calibmon.store.runs import Run
from calibmon.store.tracking import connect

VERSION_TAG = "calibmon.registered_version"


@dataclass(frozen=True)
class CalibrationSet:
    """Holds rows with some labels, and the model that scored them."""

    parts: Sequence[LabelledPart]
    output_spec: OutputSpec
    model: LoadedModel | None
    scorer: Scorer
    sample: Sample
    profile: Profile | None
    provenance: dict[str, str]
    broken: Alarm | None = None  # an open `input` alarm, under which no correction is fitted

    @classmethod
    def of(
        cls,
        rows: ScoredRows,
        model: LoadedModel | None,
        scorer: Scorer,
        profile: Profile | None,
        settings: Settings,
    ) -> "CalibrationSet":
        records, facts = (
            rows.stored.records,
            provenance_of(rows, model.ref if model else None, settings),
        )
        if settings.since is not None and rows.stored.times is None:
            raise CalibmonError(
                "`since` chooses rows by their date, and these have none. Name a column of dates "
                "in `time`, or leave `since` out."
            )
        part = LabelledPart(pa.concat_tables(read_tables(records.path)), terms_now(settings), now())
        return cls([part], records.output_spec, model, scorer, rows.output.sample, profile, facts)

    def since(self, date: str | None) -> "CalibrationSet":
        """Keep the rows from a date on, of the parts that have times."""
        if date is None:
            return self
        start = np.datetime64(parse_since(date), "ms")
        parts = [
            replace(part, table=part.table.filter(part.table["time"].to_numpy() >= start))
            if "time" in part.table.column_names
            else part
            for part in self.parts
        ]
        if not (parts := [part for part in parts if len(part.table)]):
            raise CalibmonError(f"No labelled row is from {date} or later. Give an earlier date.")
        return replace(self, parts=parts)


def recalibrate_alone(settings: Settings, source: Source | None) -> Recalibration:
    """Recalibrate a model that has no monitor."""
    if source is None or settings.target is None:
        raise CalibmonError("Without a monitor, give --data FILE and --target COLUMN.")
    model = models.load_given(connect(), settings.model)
    ref, scorer, profile = model.ref if model else None, scorer_for(model, settings), None
    with scratch() as folder:
        path = folder / "rows.parquet"
        rows = score(source, scorer, settings, path, builds_profile=settings.abstain)
        if settings.abstain:
            profile = build_baseline(rows, scorer, ref, settings)[0].profile
        chosen = CalibrationSet.of(rows, model, scorer, profile, settings).since(settings.since)
    return recalibrate_in(Run.start_alone("recalibration", "recalibration"), chosen, settings)


def recalibrate_in(run: Run, rows: CalibrationSet, settings: Settings) -> Recalibration:
    """Try a correction, and record the attempt in a run of its own."""
    result, publication = correct(rows, settings, run, "")
    if result.before:
        document = with_report_link(result.describe(), run)
        result = replace(result, describe=lambda: document)
    tags = {"calibmon.reason": result.reason}
    if result.registered:
        tags[VERSION_TAG] = f"{result.name}/{result.version}"
    publish(run, replace(publication, description=as_markdown(result.describe()), tags=tags), now())
    run.finish()
    return result


def correct(
    rows: CalibrationSet, settings: Settings, run: Run, under: str
) -> tuple[Recalibration, Publication]:
    """Fit, judge and register. The caller logs the publication at `under`.

    A refusal is a result, not an error.
    """
    ref = rows.model.ref if rows.model else None
    name, links = settings.name or (ref.name if ref else None), links_for(rows.provenance, ref)
    try:
        evaluation, held_out = _evaluate(rows, settings)
    except Refused as refusal:
        refused = Document("Nothing was registered", verdict=[str(refusal)])
        result = Recalibration(
            False, name, None, settings.method, None, {}, {}, str(refusal), describe=lambda: refused
        )
        return result, Publication(as_markdown(refused), params=rows.provenance, links=links)
    reason, version, headline = evaluation.reason, None, "Nothing was registered"
    try:
        if evaluation.proved:
            name, version, has_alias = _register(rows, evaluation, held_out, settings, run, under)
            headline = f"Registered {name} version {version}"
            if has_alias:
                headline += f" as @{registry.ALIAS}"
            else:
                reason = (
                    f"The alias {registry.ALIAS!r} is yours, on a version that calibmon did not "
                    f"make, so it stays. {reason}"
                )
    except Refused as refusal:
        reason = f"{refusal} {reason}"
    facts = rows.provenance | {"split": evaluation.split.description, "method": evaluation.method}
    facts = with_measurement(facts, evaluation.before)
    document = describe_evaluation(evaluation, headline, reason, facts)
    temperature = evaluation.correction.temperature
    sides = {"before": evaluation.before.metrics, "after": evaluation.after.metrics}
    metrics = {f"{side}/{key}": value for side, own in sides.items() for key, value in own.items()}
    result = Recalibration(
        registered=version is not None,
        name=name,
        version=version,
        method=evaluation.method,
        temperature=temperature,
        before=sides["before"],
        after=sides["after"],
        reason=reason,
        describe=lambda: document,
    )
    return result, Publication(
        as_markdown(document),
        metrics | {"fitted_temperature": temperature},
        facts,
        files=dict(evaluation_files(evaluation, document, settings.plots)),
        links=links,
    )


def _evaluate(rows: CalibrationSet, settings: Settings) -> tuple[HoldoutEvaluation, pa.Table]:
    """Return the evaluation, and the held-out rows that a promotion takes as its baseline."""
    if rows.broken is not None:
        raise Refused(
            "An input is broken, and a correction for that would be wrong once it is mended. "
            f"{rows.broken.message}"
        )
    spec = rows.output_spec
    table = rows_to_learn_from(rows.parts, spec)
    if "id" in table.column_names and "cluster" not in table.column_names:
        ids = table["id"].drop_null()
        table = with_ids_as_clusters(table) if len(ids.unique()) < len(ids) else table
    scored = uncorrected_predictions(table, spec, device_for_sums(rows.scorer.device))
    usable = np.flatnonzero((scored.labels >= 0) & (scored.weight_array() > 0))
    times = table["time"].to_numpy() if "time" in table.column_names else None
    evaluation = try_correction(
        scored.take(usable), spec.correction, None if times is None else times[usable], settings
    )
    fitting, judging = usable[evaluation.split.fitting], usable[evaluation.split.judging]
    unlabelled = _held_out_like(
        np.flatnonzero(scored.labels == UNLABELLED), fitting, judging, times
    )
    return evaluation, table.take(np.union1d(judging, unlabelled))


def _held_out_like(unlabelled: Array, fitting: Array, judging: Array, times: Array | None) -> Array:
    """Hold out unlabelled rows as the labelled were, so that together they stand for all rows."""
    if times is not None and times[fitting].max() < times[judging].min():
        return unlabelled[times[unlabelled] >= times[judging].min()]
    count = round(len(unlabelled) * len(judging) / (len(fitting) + len(judging)))
    return np.random.default_rng(0).permutation(unlabelled)[:count]


def _register(
    rows: CalibrationSet,
    evaluation: HoldoutEvaluation,
    held_out: pa.Table,
    settings: Settings,
    run: Run,
    under: str,
) -> tuple[str, str, bool]:
    model, flavour, correction = rows.model, rows.scorer.flavour, evaluation.correction
    if model is None or flavour is None:
        raise Refused(
            "The scores were saved with the rows, so there is no model to register: apply the "
            "correction where they are made."
        )
    name = registry.name_for(run.client, model.ref, settings.name)
    if settings.abstain and rows.profile is None:
        raise Refused("`abstain` needs a reference of at least 200 rows.")
    tags = {
        registry.METHOD_TAG: correction.method,
        registry.FAMILY_TAG: model.ref.family or "",
        registry.RUN_TAG: run.id,
        registry.FOLDER_TAG: under,
        "calibmon.temperature": repr(correction.temperature),
        "calibmon.source": str(model.ref),
    }
    with scratch() as folder:
        # A version must never exist without the rows that a promotion needs.
        write_tables(path := folder / "held_out.parquet", [held_out])
        run.log_files({HELD_OUT_FILE: path}, under)

        def save(identity: dict[str, Any]) -> Path:
            profile = rows.profile if settings.abstain else None
            usage = replace(flavour.usage, threshold=rows.output_spec.score_spec.own_threshold)
            saved = save_corrected(folder, model, correction, flavour, usage, profile, identity)
            rehearse(saved, correction, rows.scorer, rows.sample)
            return saved

        summary = Document(f"{model.ref}, recalibrated by calibmon", verdict=[evaluation.reason])
        return name, *registry.register(run, name, save, tags, as_markdown(summary))
