"""Every number against an independent one."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from pytest import approx
from scipy import stats
from scipy.optimize import brentq, minimize_scalar
from scipy.special import log_softmax, logit, softmax
from sklearn import metrics as sk

import calibmon
from calibmon.stats.histogram import EXACT_ROWS
from support import binary, multiclass


def plain_ece(happened, scores, bins=12):
    index = np.clip(np.ceil(scores * bins).astype(int) - 1, 0, bins - 1)
    return np.abs(np.bincount(index, happened - scores)).sum() / len(scores)


def best_temperature(labels, logits):
    def loss(log_t):
        return -log_softmax(logits / np.exp(log_t), axis=1)[np.arange(len(labels)), labels].mean()

    return np.exp(
        minimize_scalar(loss, bounds=(-8, 12), method="bounded", options={"xatol": 1e-10}).x
    )


@pytest.mark.parametrize(("rows", "mean"), [(60, 0), (3000, -4), (EXACT_ROWS + 5000, -1)])
def test_binary_metrics(random, rows, mean):
    labels, p = binary(random, rows, slope=0.7, intercept=0.3, mean=mean)
    report = calibmon.assess(labels, probabilities=p)
    line = sm.GLM(labels, sm.add_constant(logit(p)), sm.families.Binomial()).fit(tol=1e-12)
    shift = sm.GLM(labels, np.ones(rows), sm.families.Binomial(), offset=logit(p)).fit(tol=1e-12)
    confidence, right = np.maximum(p, 1 - p), (p > 0.5) == labels
    expected = {
        "rows": rows,
        "positives": labels.sum(),
        "intercept": line.params[0],
        "slope": line.params[1],
        "slope_low": line.conf_int()[1, 0],
        "intercept_high": line.conf_int()[0, 1],
        "intercept_in_the_large": shift.params[0],
        "intercept_in_the_large_low": shift.conf_int()[0, 0],
        "temperature": best_temperature(labels, np.column_stack([0 * p, logit(p)])),
        "brier": sk.brier_score_loss(labels, p),
        "log_loss": sk.log_loss(labels, p),
        "auroc": sk.roc_auc_score(labels, p),
        "accuracy": right.mean(),
        "accuracy_low": stats.binomtest(right.sum(), rows).proportion_ci(method="wilson").low,
        "mean_confidence": confidence.mean(),
        "overconfidence": confidence.mean() - right.mean(),
        "high_confidence_share": (confidence > 0.9).mean(),
        "mean_predicted": p.mean(),
        "observed_rate": labels.mean(),
        "ece": plain_ece(labels, p),
        "ece_top_label": plain_ece(right, confidence),
        "spiegelhalter_z": ((labels - p) @ (1 - 2 * p))
        / np.sqrt(((1 - 2 * p) ** 2 * p * (1 - p)).sum()),
    }
    tolerance = {"accuracy_low": 2e-3 if rows < 100 else 2e-5}
    for name, value in expected.items():
        assert report.metrics[name] == approx(value, abs=tolerance.get(name, 1e-6)), name


def test_multiclass_metrics(random):
    labels, logits = multiclass(random, 4000, temperature=2.5)
    p = softmax(logits, axis=1)
    right, confidence = p.argmax(1) == labels, p.max(1)
    line = sm.Logit(right, sm.add_constant(logit(confidence))).fit(disp=0)
    expected = {
        "temperature": best_temperature(labels, logits),
        "brier": sum(sk.brier_score_loss(labels == k, p[:, k]) for k in range(5)),
        "log_loss": sk.log_loss(labels, p),
        "auroc": sk.roc_auc_score(labels, p, multi_class="ovr"),
        "ece": plain_ece(right, confidence),
        "ece_classwise": np.mean([plain_ece(labels == k, p[:, k]) for k in range(5)]),
        "intercept": line.params[0],
        "slope": line.params[1],
    }
    for scores in ({"logits": logits}, {"probabilities": p}):
        report = calibmon.assess(labels, **scores)
        assert {name: report.metrics[name] for name in expected} == approx(expected, abs=1e-6)
    one_class = sm.Logit(labels == 3, sm.add_constant(logit(p[:, 3]))).fit(disp=0)
    assert report.per_class.loc[3, ["intercept", "slope"]].tolist() == approx(
        one_class.params, abs=1e-4
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("rows", "classes", "tolerance"), [(6000, 60, 1e-12), (75_000, 60, 2e-5)])
def test_each_of_many_classes(random, rows, classes, tolerance, weighted):
    """The larger size is ranked by cell, and takes more than one stretch of blocks."""
    labels, logits = multiclass(random, rows, classes, temperature=2)
    p, weights = softmax(logits, axis=1), random.exponential(size=rows) if weighted else None
    labels[:40] = classes  # a class that the model does not know
    report = calibmon.assess(
        labels, logits=logits, classes=[*range(classes)], weights=weights, unknown_labels="wrong"
    )
    each = labels[:, None] == np.arange(classes)
    share = np.full(rows, 1 / rows) if weights is None else weights / weights.sum()
    gaps = (each - p) * share[:, None]
    eces = [
        np.abs(np.bincount((p[:, k] * 12).astype(int), gaps[:, k])).sum() for k in range(classes)
    ]
    areas = sk.roc_auc_score(each[:, :6], p[:, :6], average=None, sample_weight=weights)
    assert report.per_class["ece"].tolist() == approx(eces, abs=1e-12)
    assert report.per_class["auroc"][:6].tolist() == approx(areas, abs=tolerance)
    assert report.metrics["brier"] == approx(share @ (((each - p) ** 2).sum(1) + ~each.any(1)))


def test_a_class_that_is_separated_has_no_line(random):
    labels, logits = multiclass(random, 3000)
    logits[:, 2] = np.where(labels == 2, 30, -30) + random.normal(size=3000)
    slopes = calibmon.assess(labels, logits=logits).per_class["slope"]
    assert slopes.isna().tolist() == [False, False, True, False, False]


def test_ece_variants(random):
    labels, p = binary(random, 1200, slope=0.6)
    metrics = calibmon.assess(labels, probabilities=p).metrics
    gaps = (labels - p)[np.argsort(p)].reshape(12, 100).mean(1)
    assert metrics["ece_equal_mass"] == approx(np.abs(gaps).mean(), abs=1e-12)
    by_bin = pd.Series(labels - p).groupby(np.ceil(p * 12)).mean()
    assert metrics["mce"] == approx(by_bin.abs().max(), abs=1e-12)
    grid = (np.arange(1000)[:, None] + 0.5) / 1000

    def smoothed(width):
        kernel = sum(stats.norm.pdf(grid, image, width) for image in (p, -p, 2 - p))
        return np.abs(kernel @ (labels - p)).mean() / len(p)

    assert metrics["ece_smooth"] == approx(brentq(lambda w: smoothed(w) - w, 0.01, 0.3), abs=1e-5)


@pytest.mark.parametrize(("rows", "mean"), [(50, -1), (1000, -1), (1000, -5)])
def test_noise_floor_is_the_mean_ece_of_calibrated_outcomes(random, rows, mean):
    labels, p = binary(random, rows, mean=mean)
    simulated = np.mean([plain_ece(random.random(rows) < p, p) for _ in range(2000)])
    assert calibmon.assess(labels, probabilities=p).metrics["ece_noise_floor"] == approx(
        simulated, rel=0.04
    )


@pytest.mark.parametrize("temperature", [0.05, 1, 50, 5000])
@pytest.mark.parametrize("classes", [2, 7])
def test_far_temperatures_are_found(random, temperature, classes):
    labels, logits = multiclass(random, 9000, classes, temperature)
    fit = calibmon.fit_temperature(labels, logits=logits)
    assert fit.temperature == approx(best_temperature(labels, logits), rel=1e-6)
    assert fit.temperature == approx(temperature, rel=0.08)
    assert fit.low < fit.temperature < fit.high


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, torch.float32])
def test_narrow_types_give_the_float64_answer(random, kind):
    labels, logits = multiclass(random, 2000)
    narrow = torch.tensor(logits).to(kind).requires_grad_()
    wide = calibmon.assess(labels, logits=narrow.detach().double().numpy())
    assert calibmon.assess(torch.tensor(labels), logits=narrow).metrics == approx(wide.metrics)


def test_twenty_million_float32_rows_are_summed_exactly():
    p = np.full(20_000_000, 0.7, dtype=np.float32)
    labels = np.arange(len(p), dtype=np.int32) % 5 < 3
    metrics = calibmon.assess(labels, probabilities=p, resamples=0).metrics
    assert metrics["ece"] == approx(float(p[0]) - 0.6, abs=1e-10)


def test_containers_agree(random):
    labels, logits = multiclass(random, 300, 3)
    p, names = softmax(logits, axis=1), np.array(["dog", "cat", "ant"])
    expected = approx(calibmon.assess(labels, probabilities=p).metrics)
    assert calibmon.assess(labels.tolist(), probabilities=p.tolist()).metrics == expected
    assert (
        calibmon.assess(
            pd.Series(labels, dtype="category"), probabilities=pd.Series(list(p))
        ).metrics
        == expected
    )
    assert calibmon.assess(names[labels], probabilities=p, classes=names).metrics == expected
    for columns in (names, [f"p_{name}" for name in names]):
        assert (
            calibmon.assess(names[labels], probabilities=pd.DataFrame(p, columns=columns)).metrics
            == expected
        )


def test_cluster_errors_match_the_jackknife(random):
    clusters = np.repeat(np.arange(60), 30)
    labels, p = binary(random, 1800, intercept=random.normal(0, 1, 60)[clusters])
    design = sm.add_constant(logit(p))
    left_out = np.array(
        [
            sm.Logit(labels[clusters != c], design[clusters != c]).fit(disp=0).params
            for c in range(60)
        ]
    )
    jackknife = np.sqrt(59 * left_out.var(0))
    found = calibmon.assess(labels, probabilities=p, clusters=clusters).estimates
    assert [found["intercept"].error, found["slope"].error] == approx(jackknife, rel=0.06)
    assert (
        found["intercept"].error
        > 1.5 * calibmon.assess(labels, probabilities=p).estimates["intercept"].error
    )


def test_weighted_errors_match_the_sandwich(random):
    labels, p = binary(random, 6000)
    weights = np.where(labels, 1, 8) * random.uniform(0.5, 1.5, 6000)
    design = sm.add_constant(logit(p))
    fit = sm.GLM(labels, design, sm.families.Binomial(), var_weights=weights).fit(cov_type="HC0")
    report = calibmon.assess(labels, probabilities=p, weights=weights)
    assert report.metrics["slope"] == approx(fit.params[1], abs=1e-6)
    assert report.estimates["slope"].error == approx(fit.bse[1], rel=0.06)
    assert report.metrics["auroc"] == approx(sk.roc_auc_score(labels, p, sample_weight=weights))


def test_multiclass_intervals_match_the_spread_of_estimates(random):
    reports = [
        calibmon.assess(y, logits=z) for y, z in (multiclass(random, 500, 4, 2) for _ in range(150))
    ]
    for name in ("temperature", "auroc", "log_loss", "brier", "overconfidence"):
        spread = np.std([report.metrics[name] for report in reports])
        assert np.mean([report.estimates[name].error for report in reports]) == approx(
            spread, rel=0.18
        ), name


def test_intervals_are_seeded_and_optional(random):
    labels, p = binary(random, 2000, slope=0.5)
    first, again, other = (
        calibmon.assess(labels, probabilities=p, seed=seed).metrics for seed in (1, 1, 2)
    )
    assert first == again
    assert first["ece_low"] != other["ece_low"]
    bare = calibmon.assess(labels, probabilities=p, resamples=0).metrics
    assert bare == {
        name: value for name, value in first.items() if not name.endswith(("_low", "_high"))
    }
