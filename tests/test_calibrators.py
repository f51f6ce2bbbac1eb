"""Each method's fit, against known truths and other libraries."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from calibmon.errors import Undefined
from calibmon.recalibration.fitting import calibrator_for, choose, fit_each
from calibmon.serving.correction import Correction
from calibmon.settings import Method
from calibmon.stats.predictions import Predictions, ScoreSpec
from support import binary, multiclass


def calibrator(labels, logits, weights=None, positive=1, current=None):
    logits = np.reshape(logits, (len(labels), -1))
    classes = tuple(range(max(2, logits.shape[1])))
    spec = ScoreSpec("logits", classes, positive if len(classes) == 2 else None, 0)
    current = current or Correction("logits", classes, spec.positive, 0)
    return calibrator_for(Predictions(torch.tensor(logits), spec, labels, weights), current)


def auto(labels, logits):
    fits = fit_each(fitted := calibrator(labels, logits), fitted.methods)
    return fits[choose(fits)].correction


def loss(labels, logits):
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()


def drawn(random, logits):
    return (logits + random.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("rows", [800, 20_000])
def test_lines_match_statsmodels(random, rows):
    labels, p = binary(random, rows, 0.6, 0.4)
    weights, x = random.gamma(2, size=rows), logit(p)
    fitted = calibrator(labels, x, weights)

    def glm(features, offset=None):
        family = sm.families.Binomial()
        return sm.GLM(labels, features, family, offset=offset, freq_weights=weights).fit().params

    platt = fitted.fit("platt").correction
    assert (platt.biases[1], 1 / platt.temperature) == approx(glm(sm.add_constant(x)), abs=5e-4)
    assert 1 / fitted.fit("temperature").correction.temperature == approx(glm(x)[0], abs=5e-4)
    shift = fitted.fit("intercept").correction.biases[1]
    assert shift == approx(glm(np.ones(rows), x)[0], abs=5e-4)


def test_a_matrix_on_many_rows_is_a_logistic_regression(random):
    logits = log_softmax(random.normal(0, 2, (20_000, 4)), axis=1)
    labels = drawn(random, logits @ (0.6 * np.eye(4) + random.normal(0, 0.2, (4, 4))))
    correction = auto(labels, logits)
    theirs = LogisticRegression(C=1e6, max_iter=1000).fit(logits, labels).predict_proba(logits)
    assert correction.method == "matrix"
    assert loss(labels, correction.logits(logits)) == approx(log_loss(labels, theirs), abs=2e-4)


def test_a_vector_recovers_each_class_s_scale(random):
    logits = log_softmax(random.normal(0, 2, (20_000, 4)), axis=1)
    scales = np.array([0.4, 0.7, 1.0, 0.5])
    correction = auto(drawn(random, logits * scales), logits)
    assert correction.method == "vector"
    assert np.array(correction.scales) / correction.temperature == approx(scales, abs=0.05)


@pytest.mark.parametrize("classes", [2, 5])
def test_a_spline_straightens_a_bent_curve(random, classes):
    logits = log_softmax(random.normal(0, 2, (40_000, classes)), axis=1)
    true = np.where(logits > -1.5, logits, -1.5 + 0.3 * (logits + 1.5))
    labels, fitting, new = drawn(random, true), slice(20_000), slice(20_000, None)
    correction = auto(labels[fitting], logits[fitting])
    line = calibrator(labels[fitting], logits[fitting]).fit("platt").correction
    best, bent, straight = (
        loss(labels[new], own[new])
        for own in (true, correction.logits(logits), line.logits(logits))
    )
    assert correction.method == "spline"
    assert bent - best < (straight - best) / 3


@pytest.mark.parametrize("classes", [2, 20])
def test_a_few_impossible_labels_do_not_rule_a_temperature(random, classes):
    labels, logits = multiclass(random, 6000, classes, 0.8)
    logits = log_softmax(logits, axis=1)
    clean = calibrator(labels, logits).fit("temperature").correction
    wrong, spoiled = np.arange(50), logits.copy()
    spoiled[wrong, labels[wrong]] = np.log(1e-12)
    robust = calibrator(labels, spoiled).fit("temperature").correction
    ruled = minimize_scalar(lambda t: loss(labels, spoiled / t), bounds=(0.1, 10)).x
    best, ours, plain = (
        loss(labels[50:], own[50:]) for own in (logits / 0.8, robust.logits(logits), logits / ruled)
    )
    assert (clean.floor, robust.floor > 0, robust.keeps_classes) == (0, True, True)
    assert ours - best < (plain - best) / 2
    assert loss(labels, robust.logits(spoiled)) < 0.95 * loss(labels, spoiled / ruled)


def test_too_many_classes_for_a_matrix_name_the_vector(random):
    fitted = calibrator(*multiclass(random, 500, 301))
    assert "matrix" not in fitted.methods
    with pytest.raises(Undefined, match="`vector`"):
        fitted.fit("matrix")


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([2, 3, 40]), st.sampled_from(get_args(Method)))
def test_what_is_served_is_what_was_fitted(seed, classes, method):
    random = np.random.default_rng(seed)
    labels, logits = multiclass(random, 300, classes, random.uniform(0.3, 5))
    fitted = calibrator(labels, logits, positive=seed % 2)
    fit = fitted.fit(method)
    served = fit.correction.logits(logits)
    assert loss(labels, served) * len(labels) == approx(fit.loss, abs=1e-3)
    assert fit.correction.logits(torch.tensor(logits)).numpy() == approx(served)
    from_probabilities = replace(fit.correction, output="probabilities", epsilon=1e-300)
    moderate = softmax(logits / 3, axis=1)
    assert from_probabilities.probabilities(moderate) == approx(
        fit.correction.probabilities(logits / 3), abs=1e-6
    )
    if fit.correction.keeps_classes:
        assert (served.argmax(1) == logits.argmax(1)).all()
    if classes == 2:
        rising = fit.correction.logits(np.linspace(-12, 12, 200)[:, None])
        assert (np.diff(rising[:, 1] - rising[:, 0]) > 0).all()
    assert np.isfinite(fit.correction.logits(logits * 1e3)).all()
    # A temperature adjusts whatever is in use, and keeps its shape.
    again = calibrator(labels, logits, positive=seed % 2, current=fit.correction).fit("temperature")
    assert again.loss <= fit.loss + 1e-3
    assert again.correction.has_shape == fit.correction.has_shape


def test_a_weight_of_two_counts_a_row_twice(random):
    x = random.normal(size=600)
    labels, twice = (random.random(600) < expit(x / 2)).astype(int), np.arange(200)
    weights = np.where(np.arange(600) < 200, 2.0, 1.0)
    weighted = calibrator(labels, x).weighted(weights).fit("platt").correction
    repeated = calibrator(np.append(labels, labels[twice]), np.append(x, x[twice])).fit("platt")
    assert weighted.temperature == approx(repeated.correction.temperature, rel=1e-4)
