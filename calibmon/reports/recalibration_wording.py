"""A recalibration, in words and small tables."""

import pandas as pd

from calibmon.recalibration.judging import HoldoutEvaluation
from calibmon.reports.document import Document
from calibmon.reports.wording import provenance_table, with_interval
from calibmon.serving.correction import Correction

_COMPARED = {
    "ece": ".4f",
    "slope": ".2f",
    "intercept_in_the_large": "+.2f",
    "log_loss": ".4f",
    "brier": ".4f",
    "mean_confidence": ".3f",
    "accuracy": ".3f",
    "auroc": ".3f",
}
_TITLES = {
    "thresholds": "At your thresholds, before and after",
    "recall": "Recall, before and after",
    "threshold_choices": "A separate choice: thresholds for the corrected scores",
    "methods": "Each method's held-out gain",
}


def describe_evaluation(
    evaluation: HoldoutEvaluation, headline: str, reason: str, provenance: dict[str, str]
) -> Document:
    before, after = evaluation.before.metrics, evaluation.after.metrics
    own = "_top_label" if evaluation.before.score_spec.is_top_label else ""
    renamed = {name: name + own for name in ("log_loss", "brier", "auroc")}
    compared = {renamed.get(name, name): spec for name, spec in _COMPARED.items()}
    comparison = pd.DataFrame(
        {
            "metric": name,
            "before": with_interval(before, name, spec),
            "after": with_interval(after, name, spec),
        }
        for name, spec in compared.items()
    )
    changed = (
        f"{evaluation.changed_classes:,} predicted classes change"
        if evaluation.changed_classes
        else "no predicted class changes"
    )
    tables = {
        _TITLES[name]: evaluation.tables[name] for name in _TITLES if name in evaluation.tables
    }
    methods = tables.pop(_TITLES["methods"])
    return Document(
        title=headline,
        verdict=[reason],
        numbers=[
            f"{parameters_in_words(evaluation.correction)}; {changed}",
            f"{provenance['data']}: {evaluation.split.description}",
        ],
        tables={"On the held-out rows": comparison} | tables,
        details={_TITLES["methods"]: methods, "How it was measured": provenance_table(provenance)},
    )


def parameters_in_words(correction: Correction) -> str:
    parts = [f"Temperature {correction.temperature:.4g}"]
    if correction.biases and correction.positive is not None:
        parts.append(f"intercept {correction.biases[correction.positive]:+.4g}")
    elif correction.biases:
        parts.append("a bias per class")
    if correction.scales:
        parts.append("a scale per class")
    if correction.matrix:
        parts.append("a weight per pair of classes")
    if correction.slopes:
        parts.append(f"a spline of {len(correction.slopes)} pieces")
    if correction.floor:
        parts.append(f"a floor of {correction.floor:.2g} under each probability")
    return ", ".join(parts)
