"""Fit the corrections, compare them on held-out rows, and decide whether one has proved itself."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pandas as pd

from calibmon.errors import Refused, Undefined
from calibmon.recalibration.decisions import Outcomes, choice_table, recall_table, threshold_table
from calibmon.recalibration.fitting import Parameters, fit
from calibmon.recalibration.split import Split, split_rows
from calibmon.serving.correction import Correction
from calibmon.settings import Method, Settings
from calibmon.stats.arrays import Array, to_array, to_tensor
from calibmon.stats.corrected import corrected
from calibmon.stats.estimate import LEVEL, Estimate, critical_value
from calibmon.stats.logistic import BACKWARDS
from calibmon.stats.measure import measure
from calibmon.stats.options import Options
from calibmon.stats.predictions import Predictions
from calibmon.stats.report import Report
from calibmon.stats.rows import describe_rows, log_losses
from calibmon.stats.totals import Totals

_SIMPLEST_FIRST: tuple[Method, ...] = get_args(Method)


@dataclass(frozen=True)
class HoldoutEvaluation:
    """A correction with its record on rows that did not fit it."""

    method: Method
    correction: Correction
    proved: bool
    reason: str
    gain: Estimate  # in log loss, paired by row
    split: Split
    before: Report
    after: Report
    changed_classes: int
    tables: dict[str, pd.DataFrame]


@dataclass(frozen=True)
class _Candidate:
    step: Parameters
    correction: Correction
    losses: Array


def try_correction(
    rows: Predictions, current: Correction, times: Array | None, settings: Settings
) -> HoldoutEvaluation:
    """`rows` hold uncorrected scores and known labels; `current` is the correction in use."""
    split = split_rows(rows, times, settings.holdout, settings.seed)
    fitting, judging = rows.take(split.fitting), rows.take(split.judging)
    served_fitting, served = corrected(fitting, current), corrected(judging, current)
    candidates: dict[Method, _Candidate] = {}
    for each in _SIMPLEST_FIRST:
        try:
            step = fit(each, served_fitting)
        except Undefined as reason:
            if each == settings.method or (each == _SIMPLEST_FIRST[-1] and not candidates):
                raise Refused(f"No {each} correction can be fitted: {reason}.") from None
        else:
            correction = current.then(each, *step)
            candidates[each] = _Candidate(step, correction, _losses(corrected(judging, correction)))
    losses = {name: candidate.losses for name, candidate in candidates.items()}
    preferred = _simplest_of_the_best(losses, judging)
    method = preferred if settings.method == "auto" else settings.method
    # Choosing the best of several on these same rows flatters it, so its interval is widened.
    looks = len(candidates) if settings.method == "auto" else 1
    today = _losses(served)
    gains = {name: _gain(today, own, judging, looks) for name, own in losses.items()}
    chosen = candidates[method]
    improved = corrected(judging, chosen.correction)
    before, after = (
        measure(replace(p, slices={}, novelty=None), Options.of(settings))
        for p in (served, improved)
    )
    proved, verdict = _verdict(method, gains, before)
    if (
        method != preferred
        and _is_clear(_gain(chosen.losses, losses[preferred], judging))
        and _is_clear(gains[preferred])
    ):
        verdict += (
            f" The method {preferred} {'does better' if proved else 'would have helped'}, with a "
            f"gain of {gains[preferred].value:.4f}: calibmon recalibrate --method {preferred}"
        )
    old, new = Outcomes.of(served), Outcomes.of(improved)
    on_fitting = Outcomes.of(corrected(fitting, chosen.correction))
    tables = {
        "methods": pd.DataFrame(
            {"method": name, "log_loss_gain": gain.value, "low": gain.low, "high": gain.high}
            for name, gain in gains.items()
        ),
        "recall": recall_table(judging, old, new, settings.threshold),
        "thresholds": threshold_table(old, new, settings),
        "threshold_choices": choice_table(
            on_fitting, new, chosen.step, rows.score_spec.positive, settings
        ),
    }
    changed = int((old.predicted != new.predicted).sum())
    filled = {name: table for name, table in tables.items() if len(table)}
    return HoldoutEvaluation(
        method,
        chosen.correction,
        proved,
        verdict,
        gains[method],
        split,
        before,
        after,
        changed,
        filled,
    )


def _verdict(method: Method, gains: dict[Method, Estimate], before: Report) -> tuple[bool, str]:
    gain, auroc = gains[method], before.estimates.get("auroc")
    if auroc and auroc.value < 0.5 and (auroc.low is None or auroc.excludes(0.5)):
        return False, f"No correction helps: {BACKWARDS}."
    interval = "no interval" if gain.low is None else f"{gain.low:.4f} to {gain.high:.4f}"
    finding = f"The held-out gain in log loss from {method} is {gain.value:.4f} ({interval})"
    if _is_clear(gain):
        return True, f"{finding}."
    if any(map(_is_clear, gains.values())):
        return False, f"{finding}, which is not clear of zero."
    return False, (
        f"{finding}, which is not clear of zero, and neither is any other method's. The model "
        "is calibrated already, or these rows are too few to prove a correction."
    )


def _simplest_of_the_best(losses: dict[Method, Array], rows: Predictions) -> Method:
    best = min(losses, key=lambda name: float(losses[name] @ rows.weight_array()))
    return next(name for name in losses if not _is_clear(_gain(losses[name], losses[best], rows)))


def _losses(predictions: Predictions) -> Array:
    blocks = predictions.blocks()
    return np.concatenate(
        [
            to_array(log_losses(describe_rows(b), b.on_device(b.labels), b.score_spec))
            for b in blocks
        ]
    )


def _gain(worse: Array, better: Array, rows: Predictions, looks: int = 1) -> Estimate:
    totals = Totals.of(
        {"gain": to_tensor(worse - better)}, to_tensor(rows.weight_array()), rows.clusters
    )
    units = totals.clusters or totals.rows
    return totals.symmetric("gain", critical_value(units, 1 - (1 - LEVEL) / looks))


def _is_clear(gain: Estimate) -> bool:
    return gain.low is not None and gain.low > 1e-9
