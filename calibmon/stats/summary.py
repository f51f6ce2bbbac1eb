"""One pass over the rows. Summaries of chunks, slices or partitions add up to that of the whole."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from calibmon.serving.novelty import FAR_OUTSIDE, FLAG_LEVEL, JUST_OUTSIDE, WITHIN
from calibmon.stats.arrays import Array
from calibmon.stats.bins import Bins, bin_of, snap_to_edges
from calibmon.stats.class_sums import sum_classes
from calibmon.stats.classes import UNKNOWN, UNLABELLED
from calibmon.stats.histogram import FINE, Histogram, cell_count, cell_of, sum_by
from calibmon.stats.options import Options
from calibmon.stats.predictions import Predictions, add, add_up
from calibmon.stats.rows import TOP_CLASSES, Rows, among_top, describe_rows, log_losses
from calibmon.stats.totals import Totals

HIGH_CONFIDENCE = 0.9 + 1e-12  # the margin keeps 1 - 0.1 from counting as above 0.9
NOVELTY_GRID = (24, 20)  # decades of the p-value in sixths x twentieths of confidence


class _Additive:
    def __add__(self: Any, other: Any) -> Any:
        return type(self)(
            *(add(getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        )


@dataclass(frozen=True)
class ConfidenceSummary(_Additive):
    """Of every row, labelled or not."""

    totals: Totals
    cells: Array  # weight by cell of the confidence's log-odds
    score_cells: Array  # and of the event's
    classes: Array  # weight by predicted class


@dataclass(frozen=True)
class OutcomeSummary(_Additive):
    """Of the labelled rows."""

    totals: Totals
    histogram: Histogram
    bins: Bins
    top_label_bins: Bins
    class_histogram: Histogram | None
    class_bins: Bins | None


@dataclass(frozen=True)
class NoveltySummary(_Additive):
    """Of the rows that have a novelty p-value."""

    totals: Totals
    grid: Array  # weight by novelty and confidence


@dataclass(frozen=True)
class Summary(_Additive):
    rows: int
    labelled_rows: int
    positives: int
    unknown_rows: int
    clipped_rows: int
    confidence: ConfidenceSummary | None
    outcomes: OutcomeSummary | None
    novelty: NoveltySummary | None


def summarise(predictions: Predictions, options: Options) -> Summary:
    return add_up(_summarise_block(block, options) for block in predictions.stretches())


def _summarise_block(block: Predictions, options: Options) -> Summary:
    rows = describe_rows(block)

    def rows_of(part: Predictions) -> Rows:
        return rows if part is block else describe_rows(part)

    counted = block if block.weights is None else block.where(block.weights > 0)
    labelled = counted.where(counted.labels != UNLABELLED)
    judged = None if counted.novelty is None else counted.where(~np.isnan(counted.novelty))
    return Summary(
        rows=len(block),
        labelled_rows=int((block.labels != UNLABELLED).sum()),
        positives=int((block.labels == block.score_spec.positive).sum())
        if block.score_spec.binary
        else 0,
        unknown_rows=int((labelled.labels == UNKNOWN).sum()),
        clipped_rows=int(rows.clipped.sum()),
        confidence=_summarise_confidence(counted, rows_of(counted), options)
        if len(counted)
        else None,
        outcomes=_summarise_outcomes(labelled, rows_of(labelled), options)
        if len(labelled)
        else None,
        novelty=_summarise_novelty(judged, rows_of(judged)) if judged else None,
    )


def _alerts(rows: Rows, options: Options) -> torch.Tensor:
    # The margin keeps 1 - 0.9 from counting as below 0.1.
    return rows.event.probability[:, 0] >= options.alert_threshold - 1e-12


def _summarise_confidence(block: Predictions, rows: Rows, options: Options) -> ConfidenceSummary:
    weights = block.device_weights()
    values = {
        "confidence": rows.confidence,
        "high_confidence": rows.confidence > HIGH_CONFIDENCE,
        "predicted": rows.event.probability[:, 0],
        "alert": _alerts(rows, options),
    }
    if promise := block.score_spec.promise:
        values["accepted"] = promise.accepts(rows.decided_confidence(block.score_spec))
    cells = score_cells = sum_by(cell_of(rows.confidence_log_odds, FINE), weights, cell_count(FINE))
    if block.score_spec.binary:
        score_cells = sum_by(cell_of(rows.event.log_odds[:, 0], FINE), weights, cell_count(FINE))
    classes = sum_by(rows.decided(block.score_spec), weights, len(block.score_spec.classes))
    return ConfidenceSummary(
        Totals.of(values, weights, block.clusters), cells, score_cells, classes
    )


def _summarise_novelty(block: Predictions, rows: Rows) -> NoveltySummary:
    assert block.novelty is not None
    weights, p_values = block.device_weights(), block.on_device(block.novelty)
    flagged = p_values <= FLAG_LEVEL
    reach = (
        torch.full_like(p_values, WITHIN) if block.reach is None else block.on_device(block.reach)
    )
    values = {
        "flagged": flagged,
        "flagged_confidence": flagged * rows.confidence,
        "flagged_confident": flagged & (rows.confidence > HIGH_CONFIDENCE),
        "just_outside": flagged & (reach == JUST_OUTSIDE),
        "outside": reach == FAR_OUTSIDE,
    }
    height, width = NOVELTY_GRID
    level = (-6 * p_values.log10() + 1e-9).long().clamp_(max=height - 1)
    grid = sum_by(level * width + bin_of(rows.confidence, width), weights, height * width)
    return NoveltySummary(Totals.of(values, weights, block.clusters), grid.reshape(NOVELTY_GRID))


def _summarise_outcomes(block: Predictions, rows: Rows, options: Options) -> OutcomeSummary:
    labels, weights, bins = block.on_device(block.labels), block.device_weights(), options.bins
    given_weights = None if block.weights is None else weights
    happened, correct = rows.happened(labels, block.score_spec), labels == rows.predicted
    probability = rows.event.probability[:, 0]
    residual, lean = happened.double() - probability, 1 - 2 * probability
    snapped = snap_to_edges(rows.event.probability, bins)
    event_bins = top_label_bins = Bins.of(snapped, happened[:, None], weights, bins)
    class_histogram = class_bins = None
    if block.score_spec.binary:
        brier = residual**2
        confidence = torch.maximum(snapped, 1 - snapped)
        top_label_bins = Bins.of(confidence, correct[:, None], weights, bins)
    elif block.score_spec.is_top_label:
        brier = residual**2
    else:
        class_histogram, class_bins, brier = sum_classes(block, rows, labels, given_weights, bins)
    values = {
        "correct": labels == rows.decided(block.score_spec),
        "overconfidence": rows.confidence - correct.double(),
        "predicted": probability,
        "happened": happened,
        "brier": brier,
        "log_loss": log_losses(rows, labels, block.score_spec),
        "spiegelhalter": residual * lean,
        "spiegelhalter_variance": lean**2 * probability * (1 - probability),
        "alert": (alerts := _alerts(rows, options)),
        "true_alert": alerts & happened,
    }
    if promise := block.score_spec.promise:
        values["accepted"] = promise.accepts(rows.decided_confidence(block.score_spec))
        values["accepted_wrong"] = values["accepted"] & ~values["correct"]
    if len(block.score_spec.classes) > TOP_CLASSES:
        values["top_5"] = among_top(rows, labels)
    return OutcomeSummary(
        Totals.of(values, weights, block.clusters),
        Histogram.of(rows.event, happened[:, None], given_weights, block.clusters),
        event_bins,
        top_label_bins,
        class_histogram,
        class_bins,
    )
