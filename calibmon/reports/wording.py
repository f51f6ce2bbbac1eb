"""A measured batch, in words and small tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pandas as pd

from calibmon.alarms.rules import Alarm
from calibmon.reports.document import Document, cell_text
from calibmon.stats.report import ReferenceStats, Report


@dataclass(frozen=True)
class BatchReport:
    name: str
    report: Report
    provenance: dict[str, str]
    reference: ReferenceStats | None = None
    ood_rows: pd.DataFrame | None = None
    notes: list[str] = field(default_factory=list)


def with_interval(metrics: Mapping[str, float], name: str, spec: str = ".3f") -> str:
    if name not in metrics:
        return "undefined"
    text = format(metrics[name], spec)
    if f"{name}_low" in metrics:
        text += f" ({metrics[f'{name}_low']:{spec}} to {metrics[f'{name}_high']:{spec}})"
    return text


def describe(batch: BatchReport, alarms: tuple[Alarm, ...]) -> Document:
    report, metrics = batch.report, batch.report.metrics
    rows, labelled = metrics["rows"], metrics["labelled_rows"]
    coverage = {0: "no labels", rows: "all labelled"}.get(labelled, f"{labelled:,} labelled")
    classes = (
        f"positive class {report.score_spec.event!r}"
        if report.score_spec.binary
        else f"{len(report.score_spec.classes)} classes"
    )
    diagnosis, kinds = report.diagnosis, {alarm.kind for alarm in alarms}
    if diagnosis is not None and "calibration" in kinds:
        diagnosis = replace(diagnosis, method=None)  # the alarm's advice rests on more batches
    verdict = [str(diagnosis) if diagnosis else "Calibration is measured once there are labels."]
    if batch.reference is not None and not alarms:
        verdict.insert(0, "No alarm.")
    return Document(
        title=f"{batch.name}: {rows:,} rows, {coverage}; {classes}",
        alarms=[alarm.message for alarm in alarms],
        verdict=verdict,
        numbers=_numbers(report, batch.reference),
        tables=_tables(batch, shows_ood_rows="ood" in kinds),
        notes=batch.notes + _reasons(report),
        details=_details(batch),
    )


def _numbers(report: Report, reference: ReferenceStats | None) -> list[str]:
    metrics, lines = report.metrics, []

    def figure(name: str, spec: str = ".3f") -> str:
        return with_interval(metrics, name, spec)

    def then(name: str, spec: str = ".3f") -> str:
        known = reference is not None and name in reference.metrics
        return f", reference {reference.metrics[name]:{spec}}" if reference and known else ""

    if "ece" in metrics:
        pair = (
            ("mean_predicted", "observed_rate")
            if report.score_spec.binary
            else ("mean_confidence", "accuracy")
        )
        predicted, observed = (cell_text(float(metrics[name])) for name in pair)
        lines += [
            f"Predicted {predicted}, observed {observed}; intercept in the large "
            f"{figure('intercept_in_the_large', '+.2f')}; slope {figure('slope', '.2f')}",
            (
                f"ECE {figure('ece')}{then('ece')}; a calibrated model would show "
                f"{metrics['ece_noise_floor']:.3f}"
            ),
            (
                f"Accuracy {figure('accuracy', '.1%')}; AUROC {figure('auroc')}; log loss "
                f"{figure('log_loss')}"
            ),
        ]
    elif "estimated_accuracy" in metrics:
        lines.append(
            f"Estimated accuracy {figure('estimated_accuracy', '.1%')}{then('accuracy', '.1%')}"
        )
    confidence = f"Mean confidence {metrics['mean_confidence']:.3f}{then('mean_confidence')}"
    if "confidence_drift_p_value" in metrics:
        p_value = metrics["confidence_drift_p_value"]
        confidence += " (drift p < 0.001)" if p_value < 0.001 else f" (drift p = {p_value:.2g})"
    lines.append(f"{confidence}; {metrics['high_confidence_share']:.1%} of rows above 0.9")
    if reference is not None and "ood_share" in metrics:
        lines.append(
            f"Unlike the reference: {figure('ood_share', '.1%')} of rows, where 1% is usual; "
            f"{metrics['ood_confident_share']:.1%} are flagged and above 0.9"
        )
    return lines


def _reasons(report: Report) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in report.undefined.items():
        # That labels or a reference are lacking is plain from the rest.
        if not reason.startswith(("no row", "there is no", "the reference has")):
            by_reason.setdefault(reason, []).append(name)
    return [
        f"Undefined because {reason}: {', '.join(names)}." for reason, names in by_reason.items()
    ]


def _slices(report: Report) -> pd.DataFrame | None:
    if report.slices is None:
        return None
    labelled = ["verdict", "ece", "slope", "intercept_in_the_large"]
    shown = labelled if "ece" in report.slices else ["mean_confidence", "ood_share"]
    return report.slices.filter(["slice", "value", "rows", *shown]).rename(
        columns={shown[-1]: "shift"} if shown is labelled else {}
    )


def _ood_rows(batch: BatchReport) -> pd.DataFrame | None:
    if batch.ood_rows is None:
        return None
    name = "id" if "id" in batch.ood_rows else "row"
    return batch.ood_rows[[name, "predicted", "confidence", "why"]].astype({name: str})


def _tables(batch: BatchReport, shows_ood_rows: bool) -> dict[str, pd.DataFrame]:
    ood_rows = _ood_rows(batch) if shows_ood_rows else None
    tables = {
        "Slices, worst first": _slices(batch.report),
        "Strange rows, worst first": None if ood_rows is None else ood_rows.head(),
    }
    return {title: table for title, table in tables.items() if table is not None}


def _details(batch: BatchReport) -> dict[str, pd.DataFrame]:
    report, metrics = batch.report, batch.report.metrics
    classes = report.per_class
    if classes is not None:
        worst_first = (classes["ece_noise_floor"] - classes["ece"]).argsort(kind="stable")
        classes = classes.iloc[worst_first][["class", "rows", "ece", "slope", "intercept", "auroc"]]
    every_metric = pd.DataFrame(
        {
            "metric": name,
            "value": float(metrics[name]),
            "low": metrics.get(f"{name}_low"),
            "high": metrics.get(f"{name}_high"),
        }
        | ({"reference": batch.reference.metrics.get(name)} if batch.reference else {})
        for name in report.estimates
    )
    tables = {
        "Strange rows, worst first": _ood_rows(batch),
        "Each class against the rest, worst first": classes,
        "All metrics, with 95% intervals": every_metric,
        "How it was measured": provenance_table(batch.provenance),
    }
    return {title: table for title, table in tables.items() if table is not None}


def provenance_table(provenance: Mapping[str, str]) -> pd.DataFrame:
    return pd.DataFrame({"setting": list(provenance), "value": list(provenance.values())})
