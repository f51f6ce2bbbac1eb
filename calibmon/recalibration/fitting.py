"""The parameters of each kind of correction."""

import numpy as np
import torch
from scipy.optimize import minimize

from calibmon.errors import Undefined
from calibmon.settings import Method
from calibmon.stats.arrays import Array, to_array
from calibmon.stats.logistic import BACKWARDS, fit_line, fit_shift
from calibmon.stats.predictions import Predictions
from calibmon.stats.rows import logits_of
from calibmon.stats.temperature import event_cells, find_temperature

Parameters = tuple[float, tuple[float, ...]]  # a temperature, and a bias per class or none

# The standard deviation of the prior that keeps a bias finite for a class with no rows.
_BIAS_PRIOR = 1.0


def fit(method: Method, predictions: Predictions) -> Parameters:
    positive = predictions.score_spec.positive
    if method == "temperature":
        return find_temperature(predictions).value, ()
    if positive is None:
        return _with_class_biases(predictions, fit_scale=method == "platt")
    cells = event_cells(predictions)
    if method == "intercept":
        slope, intercept = 1.0, fit_shift(cells).value
    else:
        line = fit_line(cells)
        slope, intercept = line.slope.value, line.intercept.value
    if slope <= 0:
        raise Undefined(BACKWARDS)
    return 1 / slope, (0.0, intercept) if positive else (intercept, 0.0)


def _with_class_biases(predictions: Predictions, fit_scale: bool) -> Parameters:
    classes = len(predictions.score_spec.classes)
    start = 1 / find_temperature(predictions).value if fit_scale else 1.0
    weights = predictions.weight_array()
    unit = (weights**2).sum() / weights.sum()
    # Each bias is measured in its own standard errors, which keeps the problem well scaled.
    stretch = 1 / np.sqrt(np.bincount(predictions.labels, weights, classes) / unit + 1)
    stretch = np.append(stretch, np.sqrt(unit / weights.sum()) * fit_scale)

    def loss_and_gradient(point: Array) -> tuple[float, Array]:
        parameters = predictions.on_device(point * stretch).requires_grad_()
        penalty = parameters[:-1].square().sum() / (2 * _BIAS_PRIOR**2)
        penalty.backward()
        total = penalty.item()
        for block in predictions.blocks():
            logits = (
                logits_of(block.scores, block.score_spec) * (start * parameters[-1].exp())
                + parameters[:-1]
            )
            losses = torch.nn.functional.cross_entropy(
                logits, block.on_device(block.labels), reduction="none"
            )
            loss = losses @ block.device_weights() / unit
            loss.backward()
            total += loss.item()
        assert parameters.grad is not None
        return total, to_array(parameters.grad) * stretch

    with torch.enable_grad():
        found = minimize(
            loss_and_gradient,
            np.zeros(classes + 1),
            jac=True,
            method="L-BFGS-B",
            options={"ftol": 1e-12},
        )
    *biases, log_scale = (found.x * stretch).tolist()
    return float(1 / (start * np.exp(log_scale))), tuple(biases)
