"""Score rows, settle how to read them, and measure them: what every workflow starts with."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from calibmon import __version__
from calibmon.alarms.watchman import Evidence, Watchman
from calibmon.inputs.batches import Batch, BatchReader, expected_names
from calibmon.inputs.features import as_in_reference
from calibmon.inputs.sources import Named, Readable
from calibmon.novelty.fitting import LEAST_ROWS, fit_profile
from calibmon.reports.wording import Finding
from calibmon.scoring.device import device_for_sums
from calibmon.scoring.harvest import Harvest, Job, harvest, numeric_names
from calibmon.scoring.reading import Reading, settle_reading
from calibmon.scoring.records import Records, check_records, read_tables, with_column, write_tables
from calibmon.scoring.sample import Sample
from calibmon.scoring.scorer import ModelScorer, Scorer
from calibmon.serving.novelty import Profile
from calibmon.settings import Settings
from calibmon.stats.accuracy import AccuracyModel
from calibmon.stats.groups import WHOLE
from calibmon.stats.measure import measure_with_summaries
from calibmon.stats.report import Options, Reference, Report
from calibmon.store.formats import ROWS_FILE, Baseline, ModelRef
from calibmon.store.models import LoadedModel


@dataclass(frozen=True)
class Basis:
    """A baseline with the files that belong to it."""

    baseline: Baseline
    profile: Profile | None
    sample: Sample


@dataclass(frozen=True)
class ScoredRows:
    source: Named
    records: Records
    harvest: Harvest
    notes: list[str]
    device: str


def scorer_for(model: LoadedModel | None, settings: Settings) -> Scorer:
    return Scorer(settings) if model is None else ModelScorer(model.pyfunc, settings, model.wrapper)


def score(
    source: Readable,
    scorer: Scorer,
    settings: Settings,
    folder: Path,
    basis: Basis | None = None,
    *,
    builds_profile: bool = False,
    optional: tuple[str, ...] = (),
    other_labels: frozenset[str] = frozenset(),
    like: Readable | None = None,
) -> ScoredRows:
    """Without a `basis`, the reading is settled on these rows, and on `other_labels` too.

    A model that does not name its inputs gets the columns that it would get of `like`.
    """
    expectation, job = scorer.expectation, Job(settings.seed, builds_profile=builds_profile)
    if basis is not None:
        expectation = replace(expectation, columns=basis.baseline.columns)
        job = Job(settings.seed, basis.baseline.reading, basis.profile)
    elif like is not None and expectation.columns is None:
        inputs = BatchReader(
            like.open((), settings), expectation, settings, optional=optional
        ).columns
        expectation = replace(expectation, columns=inputs)
    table = source.open(expected_names(expectation, settings, scorer.saved), settings)
    reader = BatchReader(table, expectation, settings, scorer.saved, optional)
    path = folder / ROWS_FILE
    gathered = harvest(reader, _with_progress(reader), scorer, job, path)
    reading, where = job.reading, table.locate("{}")
    if reading is None:
        assert gathered.survey is not None
        survey = replace(gathered.survey, labels=gathered.survey.labels | other_labels)
        reading = settle_reading(scorer, gathered.first, survey, settings)
        check_records(path, reading, where)
    return ScoredRows(
        source,
        Records(path, reading, device_for_sums(scorer.device), where),
        gathered,
        reader.notes,
        str(scorer.device),
    )


def _with_progress(reader: BatchReader) -> Iterator[Batch]:
    with tqdm(
        total=reader.table.rows, unit=" rows", unit_scale=True, delay=1, leave=False, disable=None
    ) as bar:
        for batch in reader:
            yield batch
            bar.update(len(batch.facts))


def make_basis(
    rows: ScoredRows, model: ModelRef | None, settings: Settings
) -> tuple[Basis, Finding]:
    """`rows` were scored with `builds_profile`; their records gain the novelty p-values."""
    views, records, notes = rows.harvest.views, rows.records, list(rows.notes)
    assert views is not None
    columns = as_in_reference(rows.harvest.columns, rows.harvest.sample.features)
    logits = records.reading.correction.uncorrected_logits(views.scores)
    clusters = views.facts["cluster"].to_numpy() if "cluster" in views.facts else None
    fitted = fit_profile(views.view, logits, numeric_names(columns), clusters, settings.seed)
    if fitted is None:
        notes.append(
            f"Rows unlike the reference cannot be flagged: that needs a reference of {LEAST_ROWS} "
            "rows, in several clusters if it has any."
        )
    else:
        _add_novelty(records.path, pd.Series(fitted[1], index=views.facts["row"]))
    report, reference, watchman = measure_reference(replace(records), settings)
    baseline = Baseline(
        model,
        {},
        columns,
        records.reading,
        reference,
        watchman,
        rows.source.name,
        fitted is not None,
    )
    facts = _provenance_of(rows, report, model, settings)
    basis = Basis(baseline, fitted[0] if fitted else None, rows.harvest.sample)
    return basis, Finding(rows.source.name, report, facts, notes=notes)


def _add_novelty(path: Path, by_row: pd.Series) -> None:
    draft = path.with_suffix(".draft")
    tables = read_tables(path)
    write_tables(
        draft,
        (
            with_column(t, "novelty", by_row.reindex(np.asarray(t["row"])).to_numpy())
            for t in tables
        ),
    )
    draft.replace(path)


def measure_reference(records: Records, settings: Settings) -> tuple[Report, Reference, Watchman]:
    report, summaries = measure_with_summaries(records, Options.of(settings))
    accuracy = AccuracyModel.of(summaries[WHOLE], records.scale.positive)
    watchman = Watchman.of(summaries, records.scale, settings.false_alarm_rate)
    return report, Reference(report.confidence, report.metrics, accuracy), watchman


def measure_batch(
    records: Records, baseline: Baseline | None, settings: Settings
) -> tuple[Report, Evidence]:
    reference = baseline.reference if baseline else None
    report, summaries = measure_with_summaries(records, Options.of(settings), reference)
    if "ood_share" not in report.estimates:
        reason = "the reference has too few rows" if baseline else "there is no reference"
        needing = ["ood_share", "ood_confidence", "ood_confident_share"]
        needing += (
            []
            if baseline
            else ["confidence_shift", "confidence_drift_p_value", "estimated_accuracy"]
        )
        report.undefined.update(dict.fromkeys(needing, reason))
    return report, baseline.watchman.evidence(summaries) if baseline else {}


def assess(
    rows: ScoredRows, baseline: Baseline | None, model: ModelRef | None, settings: Settings
) -> tuple[Finding, Evidence]:
    report, evidence = measure_batch(rows.records, baseline, settings)
    facts = _provenance_of(rows, report, model, settings)
    if baseline is not None:
        facts["reference"] = baseline.data_name
    strange = rows.harvest.strange
    strange = (
        None if strange is None else strange.drop(columns="strangeness").reset_index(drop=True)
    )
    reference = baseline.reference if baseline else None
    return Finding(rows.source.name, report, facts, reference, strange, rows.notes), evidence


def provenance(
    name: str,
    digest: str,
    reading: Reading,
    device: object,
    model: ModelRef | None,
    settings: Settings,
) -> dict[str, str]:
    """How the numbers were made."""
    facts = {
        "data": name,
        "data_digest": digest,
        "split": "none: every row is measured",
        "model": model or "scores saved with the rows",
        "output": reading.scale.output,
        "classes": json.dumps(reading.scale.classes[:200], ensure_ascii=False),
        "positive": reading.scale.event if reading.scale.binary else None,
        "weight": settings.weight,
        "bins": settings.bins,
        "epsilon": reading.scale.epsilon,
        "resampling_unit": f"cluster ({settings.cluster})" if settings.cluster else "row",
        "resamples": settings.resamples,
        "seed": settings.seed,
        "device": device,
        "version": __version__,
    }
    return {key: str(value) for key, value in facts.items() if value is not None}


def with_counts(facts: dict[str, str], report: Report) -> dict[str, str]:
    return facts | {
        name: str(report.metrics[name]) for name in ("rows", "positives") if name in report.metrics
    }


def _provenance_of(
    rows: ScoredRows, report: Report, model: ModelRef | None, settings: Settings
) -> dict[str, str]:
    source, reading = rows.source, rows.records.reading
    return with_counts(
        provenance(source.name, source.digest, reading, rows.device, model, settings), report
    )
