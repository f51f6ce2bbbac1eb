"""A finding -> a run's files, metrics and description."""

import time
from dataclasses import replace
from pathlib import Path

import pandas as pd

from calibmon.alarms.rules import Alarm
from calibmon.reports.artifacts import PAGE, Pictures, write_page
from calibmon.reports.document import Document, as_markdown, as_terminal_text
from calibmon.reports.wording import BatchReport, describe
from calibmon.scoring.sample import Sample
from calibmon.settings import Settings
from calibmon.store.basis import Basis
from calibmon.store.formats import ModelRef, Result
from calibmon.store.runs import DESCRIPTION, Links, Run, table_tag

STATUS_TAG = "calibmon.status"


def now() -> int:
    return int(time.time() * 1000)


def document_for(
    finding: BatchReport, alarms: tuple[Alarm, ...], run: Run, under: str = ""
) -> Document:
    document = describe(finding, alarms)
    return replace(document, links={"Report": run.link(f"/artifacts/{under}{PAGE}")})


def result_of(finding: BatchReport, alarms: tuple[Alarm, ...], run: Run) -> Result:
    text = as_terminal_text(document_for(finding, alarms, run))
    return Result(
        finding.name, run.id, finding.report.metrics, finding.report.undefined, alarms, text
    )


def log_finding(
    run: Run,
    folder: Path,
    finding: BatchReport,
    alarms: tuple[Alarm, ...],
    pictures: Pictures,
    model: ModelRef | None,
    timestamp: int,
    tags: dict[str, str] | None = None,
) -> None:
    """Into a run of calibmon's own. Doing it again with the same `timestamp` doubles nothing."""
    document = document_for(finding, alarms, run)
    write_page(folder, document, pictures)
    run.upload(folder)
    links = links_for(finding.provenance, model)
    run.log_inputs(links)
    run.log_metrics(finding.report.metrics, timestamp, links=links)
    state = {STATUS_TAG: "alarm" if alarms else "ok", DESCRIPTION: as_markdown(document)}
    run.log_facts(finding.provenance, state | table_tag(folder) | (tags or {}))


def links_for(provenance: dict[str, str], model: ModelRef | None) -> Links:
    return Links(
        model.model_id if model else None, provenance["data"][:200], provenance["data_digest"]
    )


def add_evidently(
    folder: Path, sample: Sample, basis: Basis, alarms: tuple[Alarm, ...], settings: Settings
) -> None:
    drifted = any(alarm.kind != "calibration" for alarm in alarms)
    if settings.evidently == "never" or (settings.evidently == "auto" and not drifted):
        return
    from calibmon.reports.evidently_report import write_evidently_report

    def with_confidence(rows: Sample) -> pd.DataFrame:
        confidence = basis.baseline.output_spec.correction.probabilities(rows.scores).max(1)
        return rows.features.assign(**{"model confidence": confidence})

    write_evidently_report(folder, with_confidence(sample), with_confidence(basis.sample))
