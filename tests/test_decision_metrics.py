"""Average precision, top-5 accuracy and the metrics at a threshold, against scikit-learn."""

import numpy as np
import pytest
from pytest import approx
from scipy.special import softmax
from sklearn import metrics

import calibmon
from calibmon.stats import histogram
from support import binary, multiclass

COSTS = {"cost_false_positive": 1, "cost_false_negative": 4}


def expected_at(threshold, labels, p, weights=None):
    alerts = p >= threshold
    table = metrics.confusion_matrix(labels, alerts, sample_weight=weights, normalize="all")
    (_, false), (missed, true) = table
    return {
        "average_precision": metrics.average_precision_score(labels, p, sample_weight=weights),
        "precision": metrics.precision_score(labels, alerts, sample_weight=weights),
        "recall": metrics.recall_score(labels, alerts, sample_weight=weights),
        "alert_rate": false + true,
        "cost": false + 4 * missed,
        "net_benefit": true - false * threshold / (1 - threshold),
        "mean_score": np.average(p, weights=weights),
    }


@pytest.mark.parametrize("decimals", [1, 12])
@pytest.mark.parametrize("weighted", [False, True])
def test_two_classes(random, decimals, weighted):
    labels, p = binary(random, 3000)
    p, weights = p.round(decimals), random.exponential(size=3000) if weighted else None
    found = calibmon.assess(labels, probabilities=p, weights=weights, threshold=[0.3, 0.9], **COSTS)
    expected = expected_at(0.3, labels, p, weights)
    assert {name: found.metrics[name] for name in expected} == approx(expected)


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_many_classes(random, monkeypatch, is_exact, weighted):
    if not is_exact:
        monkeypatch.setattr(histogram, "EXACT_ROWS", 0)
    labels, logits = multiclass(random, 4000, classes=12)
    weights = random.exponential(size=4000) if weighted else None
    found, p = calibmon.assess(labels, logits=logits, weights=weights), softmax(logits, 1)
    expected = metrics.average_precision_score(np.eye(12)[labels], p, sample_weight=weights)
    assert found.metrics["average_precision"] == approx(expected, abs=1e-9 if is_exact else 2e-3)
    top = metrics.top_k_accuracy_score(labels, p, k=5, sample_weight=weights)
    assert found.metrics["top_5_accuracy"] == approx(top)
    assert found.class_shares.to_numpy() == approx(
        np.bincount(p.argmax(1), weights) / (weights.sum() if weighted else 4000)
    )
    assert "`threshold`" in found.undefined["precision"]


@pytest.mark.parametrize("decimals", [1, 12])
def test_average_precision_from_the_cells(random, monkeypatch, decimals):
    monkeypatch.setattr(histogram, "EXACT_ROWS", 0)
    labels, p = binary(random, 50_000)
    found = calibmon.assess(labels, probabilities=p.round(decimals)).metrics["average_precision"]
    assert found == approx(metrics.average_precision_score(labels, p.round(decimals)), abs=1e-4)


def test_a_label_among_tied_zeros_gets_its_chance_of_the_top_five():
    p = np.tile([0.7, 0.3, 0, 0, 0, 0, 0, 0], (4, 1))
    found = calibmon.assess([0, 1, 2, 7], probabilities=p, classes=range(8))
    assert found.metrics["top_5_accuracy"] == approx((1 + 1 + 0.5 + 0.5) / 4)


def test_what_the_rows_cannot_define_is_undefined(random):
    labels, p = binary(random, 500)
    found = calibmon.assess(labels, probabilities=p / 3)
    assert (found.metrics["recall"], found.metrics["alert_rate"]) == (0, 0)
    assert found.metrics["recall_high"] > 0 and {"precision", "cost"} <= found.undefined.keys()


@pytest.mark.parametrize("copies", [1, 4])
def test_intervals_cover(random, copies):
    truth, covered = expected_at(0.3, *binary(random, 400_000)), []
    for _ in range(150):
        labels, p = (each.repeat(copies) for each in binary(random, 400))
        clusters = np.arange(400).repeat(copies) if copies > 1 else None
        found = calibmon.assess(
            labels, probabilities=p, clusters=clusters, threshold=0.3, resamples=100, **COSTS
        ).metrics
        covered.append([found[f"{n}_low"] <= truth[n] <= found[f"{n}_high"] for n in truth])
    assert np.mean(covered, 0).min() > 0.89 and np.mean(covered) < 0.975


def test_the_error_of_the_mean_average_precision_is_its_spread(random):
    found = [
        calibmon.assess(labels, logits=logits, resamples=100).estimates["average_precision"]
        for labels, logits in (multiclass(random, 800, classes=4) for _ in range(80))
    ]
    spread = np.std([each.value for each in found])
    assert np.mean([each.error for each in found]) == approx(spread, rel=0.2)
