"""What the charts show of each batch. It is plain data, so that it can be kept as JSON."""

from collections.abc import Sequence
from typing import Any

from calibmon.causes.changes import InputComparison
from calibmon.state.baseline import Baseline
from calibmon.state.batch import Batch
from calibmon.stats.report import Report

WITH_INTERVALS = (
    *("intercept_in_the_large", "slope", "ece", "auroc", "accuracy", "precision", "recall"),
    *("accepted_error", "mean_score", "mean_confidence", "ood_share"),
)
_PLAIN = ("rows", "labelled_rows", "label_coverage", "log_loss", "uncorrected_log_loss")
_KEPT = (*_PLAIN, *(name + end for name in WITH_INTERVALS for end in ("", "_low", "_high")))
_MOST_INPUTS, _MOST_GROUPS = 8, 20

Point = dict[str, Any]


def largest_effects(inputs: InputComparison) -> dict[str, float]:
    moved = (own for own in inputs.changes[:_MOST_INPUTS] if own.effect > 0)
    return {str(own.column): round(own.effect, 5) for own in moved}


def shifts_of_largest(report: Report) -> dict[str, float]:
    if report.slices is None or "intercept_in_the_large" not in report.slices:
        return {}
    largest = report.slices.dropna(subset="intercept_in_the_large").nlargest(_MOST_GROUPS, "rows")
    names = largest["slice"].astype(str) + " = " + largest["value"].astype(str)
    return dict(zip(names, largest["intercept_in_the_large"].round(3).tolist(), strict=True))


def points_of(batches: Sequence[Batch], baseline: Baseline) -> list[Point]:
    """Return a point for each batch that counts. `baseline` has scored them all."""
    known = baseline.reference.metrics | {
        "accepted_error": baseline.reference.metrics.get("max_error")
    }
    shared: Point = {f"{name}_reference": known.get(name) for name in WITH_INTERVALS}
    shared |= {"model": str(baseline.model or "saved scores")}
    return [
        {name: batch.outcome.metrics[name] for name in _KEPT if name in batch.outcome.metrics}
        | shared
        | {
            "name": batch.name,
            "time": batch.time,
            "watched": batch.watched,
            "order": batch.order,
            "position": batch.position,
            "baseline": batch.baseline,
            "alarms": {
                alarm.kind: [alarm.since, alarm.finding if alarm.opened_by == batch.name else ""]
                for alarm in batch.alarms
            },
            "inputs": batch.input_effects,
            "slices": batch.slice_shifts,
        }
        for batch in batches
        if not batch.withdrawn
    ]
