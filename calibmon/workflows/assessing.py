"""A batch's scored rows -> what is found in them."""

from calibmon.alarms.rules import Alarm, AlarmState, Evidence
from calibmon.reports.wording import BatchReport
from calibmon.scoring.records import Records
from calibmon.settings import Settings
from calibmon.stats.measure import measure_with_summaries
from calibmon.stats.report import Options, Report
from calibmon.store.basis import Basis
from calibmon.store.formats import Baseline, ModelRef
from calibmon.workflows.provenance import provenance_of, with_counts
from calibmon.workflows.scored import ScoredRows


def measure_batch(
    records: Records, baseline: Baseline | None, settings: Settings
) -> tuple[Report, Evidence]:
    reference = baseline.reference if baseline else None
    report, summaries = measure_with_summaries(records, Options.of(settings), reference)
    if "ood_share" not in report.estimates:
        reason = "the reference has too few rows" if baseline else "there is no reference"
        needing = ["ood_share", "ood_confidence", "ood_confident_share"]
        if baseline is None:
            needing += ["confidence_shift", "confidence_drift_p_value", "estimated_accuracy"]
        report.undefined.update(dict.fromkeys(needing, reason))
    return report, baseline.rules.evidence(summaries) if baseline else {}


def assess(
    rows: ScoredRows, baseline: Baseline | None, model: ModelRef | None, settings: Settings
) -> tuple[BatchReport, Evidence]:
    report, evidence = measure_batch(rows.records, baseline, settings)
    facts = with_counts(provenance_of(rows, model, settings), report)
    if baseline is not None:
        facts["reference"] = baseline.data_name
    ood_rows = rows.output.ood_rows
    if ood_rows is not None:
        ood_rows = ood_rows.drop(columns="strangeness").reset_index(drop=True)
    reference = baseline.reference if baseline else None
    return BatchReport(rows.source.name, report, facts, reference, ood_rows, rows.notes), evidence


def assess_alone(
    rows: ScoredRows, basis: Basis | None, model: ModelRef | None, settings: Settings
) -> tuple[BatchReport, tuple[Alarm, ...]]:
    """As the first batch of a monitor would be."""
    finding, evidence = assess(rows, basis.baseline if basis else None, model, settings)
    if basis is None:
        return finding, ()
    return finding, basis.baseline.rules.after(AlarmState(), evidence, 1, finding.name).alarms
