"""The temperature that minimises the log loss of softmax(logits / T)."""

import math
from functools import partial

import numpy as np
import torch

from calibmon.errors import Undefined
from calibmon.stats import estimate
from calibmon.stats.cells import Cells
from calibmon.stats.estimate import Estimate
from calibmon.stats.histogram import FINE, Histogram
from calibmon.stats.logistic import BACKWARDS, CONSTANT, Line, fit_line, fit_scale
from calibmon.stats.predictions import Predictions, RowSource, add_up
from calibmon.stats.rows import describe_rows, logits_of
from calibmon.stats.totals import Totals

_START_ROWS = 2_000


def event_cells(predictions: Predictions) -> Cells:
    """The histogram alone, for callers that need a fit and no report."""

    def histogram(block: Predictions) -> Histogram:
        rows = describe_rows(block)
        happened = rows.happened(block.on_device(block.labels), block.scale)[:, None]
        weights = block.on_device(block.weight_array())
        return Histogram.of(rows.event, happened, weights, FINE, block.clusters)

    return Cells(add_up(map(histogram, predictions.blocks())))


def find_temperature(predictions: Predictions) -> Estimate:
    known = predictions.with_known_labels()
    if len(known) < 2:
        raise Undefined("there are fewer than two labelled rows")
    if known.scale.binary:
        cells = event_cells(known)
        return binary_temperature(cells, fit_line(cells))
    return multiclass_temperature(known)


def multiclass_temperature(source: RowSource) -> Estimate:
    head = source.head()
    if not source.total(partial(_differs_from, head.scores[0].cpu())):
        raise Undefined(CONSTANT)
    return _inverse(_multiclass_scale(source, _starting_scale(head)))


def _differs_from(row: torch.Tensor, predictions: Predictions) -> bool:
    row = row.to(predictions.scores.device)
    return any((block.scores != row).any() for block in predictions.blocks())


def binary_temperature(cells: Cells, line: Line) -> Estimate:
    return _inverse(fit_scale(cells, line))


def _inverse(scale: Estimate) -> Estimate:
    if scale.error is None or scale.low is None or scale.high is None:
        return Estimate(1 / scale.value)
    return Estimate(1 / scale.value, scale.error / scale.value**2, 1 / scale.high, 1 / scale.low)


def _multiclass_scale(source: RowSource, scale: float) -> Estimate:
    """1 / T. The loss is convex in it, so Halley's steps inside a bracket cannot go astray."""
    low, high = 0.0, math.inf
    for _ in range(200):
        totals = source.total(partial(_derivative_totals, scale))
        if totals is None:
            raise Undefined("no row has a label that the model knows")
        if totals.mean("wrong") == 0:
            raise Undefined("every top label is right, so the loss falls without end as T nears 0")
        if totals.mean("gradient_at_zero") >= 0:
            raise Undefined(BACKWARDS)
        gradient, curvature = totals.mean("gradient"), totals.mean("curvature")
        low, high = (scale, high) if gradient < 0 else (low, scale)
        step = math.inf
        if curvature > 0:
            newton = gradient / curvature
            step = -newton / min(max(1 - newton * totals.mean("skew") / curvature / 2, 0.5), 2)
        if abs(step) < 1e-4 * scale:  # the error after this step is of the order of its cube
            error = totals.error("gradient") / curvature
            return estimate.positive(scale + step, error, totals.critical)
        if max(low, scale / 8) < scale + step < min(high, scale * 8):
            scale += step
        else:
            scale = math.sqrt(max(low, scale / 64) * min(high, scale * 64))
    raise Undefined("the log loss has no minimum at a temperature that float64 can hold")


def _starting_scale(predictions: Predictions) -> float:
    if len(predictions) < 4 * _START_ROWS:
        return 1.0
    sample = np.linspace(0, len(predictions) - 1, max(_START_ROWS, len(predictions) // 32))
    part = predictions.take(sample.astype(np.int64))
    try:
        return _multiclass_scale(part, _starting_scale(part)).value
    except Undefined:
        return 1.0


def _derivative_totals(scale: float, predictions: Predictions) -> Totals | None:
    return add_up(_derivatives(block, scale) for block in predictions.with_known_labels().blocks())


def _derivatives(block: Predictions, scale: float) -> Totals:
    """Of each row's loss by the scale: the cumulants of the logits under the scaled softmax."""
    logits = logits_of(block.scores, block.scale)
    centred = logits - logits.amax(1, keepdim=True)
    true = centred.gather(1, block.on_device(block.labels)[:, None])[:, 0]
    ones = centred.new_ones(centred.shape[1])  # a product sums short rows faster than sum(1)
    terms = (centred * scale).clamp_(min=-600).exp_()  # exp is slow on its way to 0
    normaliser = terms @ ones
    first, second, third = (terms.mul_(centred) @ ones / normaliser for _ in range(3))
    values: dict[str, torch.Tensor] = {
        "gradient": first - true,
        "curvature": second - first**2,
        "skew": third - 3 * first * second + 2 * first**3,
        "gradient_at_zero": centred @ ones / len(ones) - true,
        "wrong": true < 0,
    }
    return Totals.of(values, block.on_device(block.weight_array()), block.clusters)
