"""Labels that favour an outcome decide nothing. benchmarks/partial_labels.py has the rates."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import lsq_linear
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

import calibmon
from benchmarks import partial_labels
from benchmarks.streams import Stream, World
from calibmon import CalibmonError
from calibmon.stats.gaps import least_score
from support import cli, loans, multiclass, scored, watch

WAITING = "waiting for labels"
BIASED = [(0.3, 0.8), (0.85, 0.35)]


def days_ago(days):
    return pd.Timestamp.now("UTC").tz_localize(None) - pd.to_timedelta(days, unit="D")


def verdict(rows, **options):
    return calibmon.assess(rows["y"], probabilities=rows["p"], **options).diagnosis.verdict


@given(st.integers(0, 10**6), st.floats(0, 30))
def test_the_least_score_is_that_of_a_bounded_least_squares(seed, size):
    random = np.random.default_rng(seed)
    log_odds, weight = np.sort(random.normal(size=12)), random.uniform(0.5, 3, 12)
    features, chance = np.vander(log_odds, 2, increasing=True), expit(log_odds)
    information, score = np.array([[9.0, 2], [2, 5]]), random.normal(size=2) * size
    whiten = np.linalg.inv(np.linalg.cholesky(information))
    steps, start = whiten @ (features.T * weight), whiten @ (score - (weight * chance) @ features)
    best = lsq_linear(steps, -start, bounds=(0, 1), method="bvls")
    found = least_score(score, information, weight, chance, features)
    assert whiten @ found == approx(start + steps @ best.x, abs=1e-6)


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        ({"coverage": BIASED[0]}, WAITING),
        ({"coverage": BIASED[1]}, WAITING),
        ({"coverage": (0, 1)}, WAITING),
        ({"coverage": (0.85, 0.35), "intercept": 0.9}, WAITING),  # The selection hides the shift.
        ({"coverage": (0.3, 0.3)}, "calibrated"),
        ({"coverage": (0.3, 0.3), "intercept": 0.9}, "too low"),
        ({"coverage": (0.3, 0.3), "slope": 0.5, "mean": 0}, "too extreme"),
        ({"coverage": (0.85, 1), "intercept": 1.5}, "too low"),
        ({"coverage": (0.99, 1)}, "calibrated"),
    ],
    ids=str,
)
def test_a_verdict_waits_unless_the_gaps_cannot_explain_it(truth, expected):
    assert [verdict(scored(10_000, seed, **truth)) for seed in range(5)].count(expected) >= 4


def test_labels_that_favour_one_of_many_classes(random):
    labels, logits = multiclass(random, 8000, 4)
    for shares, expected in (([0.9, 0.3, 0.3, 0.3], WAITING), ([0.4] * 4, "calibrated")):
        partial = np.where(random.random(8000) < np.take(shares, labels), labels, np.nan)
        assert calibmon.assess(partial, logits=logits).diagnosis.verdict == expected


@pytest.mark.parametrize(("coverage", "rows"), list(itertools.product(BIASED, (150, 3000))))
def test_biased_streams_stay_quiet(coverage, rows):
    world = World(coverage=coverage)
    assert not any(partial_labels.alarms_falsely(world, rows, 12, seed) for seed in range(4))


def test_an_audit_alarms_as_soon_as_its_rows_alone_would_and_clears():
    audit, whole = (
        np.median([partial_labels.delay(*each, 3, seed) for seed in range(15)])
        for each in ((World(coverage=(0.15, 0.15)), 2000), (World(), 300))
    )
    assert audit <= whole
    stream = Stream(World(), 0)
    assert stream.run(World(coverage=(0.15, 0.15), intercept=0.9), 2000, 3).alarms
    assert stream.run(World(coverage=(0.85, 0.35), intercept=0.9), 2000, 6).alarms
    assert not stream.run(World(coverage=(0.15, 0.15)), 2000, 20).alarms


def test_a_finding_that_holds_however_the_rest_fall_alarms():
    (alarm,) = Stream(World(), 0).add(World(coverage=(0.6, 1), intercept=2), 3000).alarms
    assert "under-predicts" in alarm.message


@pytest.mark.parametrize("coverage", [*BIASED, (0, 1)])
def test_biased_labels_raise_no_alarm_and_register_nothing(client, logged, coverage, random):
    def calibrated(seed):
        return loans(4000, seed, sharpness=2)

    monitor = calibmon.Monitor.create(
        model="models:/loans/1", reference=calibrated(1), target="outcome", positive="default",
        plots="none", evidently="never",
    )  # fmt: skip
    for seed in (2, 3):
        rows = calibrated(seed)
        shares = np.where(rows["outcome"] == "default", coverage[1], coverage[0])
        rows["outcome"] = rows["outcome"].where(random.random(len(rows)) < shares)
        (result,) = monitor.watch(rows)
        assert (result.status, result.verdict) == ("ok", WAITING)
        assert "label_delay" in str(result) and "selective_labels" in str(result)
    for refused in (monitor.recalibrate(method="auto"), monitor.recalibrate(rows, method="auto")):
        assert not refused.registered and WAITING in refused.reason
    assert len(client.search_model_versions()) == 1


def test_a_correction_uses_an_audit_and_leaves_out_biased_batches(saved):
    monitor = saved()
    for seed in (2, 3):
        monitor.watch(scored(5000, seed, intercept=0.8, coverage=(0.2, 0.2)))
    monitor.watch(scored(5000, 4, intercept=0.8, coverage=(0, 1)))
    before = monitor.recalibrate(method="intercept").before
    assert (before["rows"], before["intercept_in_the_large"]) == approx((1000, 0.8), rel=0.2)


def test_a_reference_with_biased_labels_is_no_yardstick(saved):
    monitor = saved(reference=scored(5000, 1, coverage=(0.3, 0.8)))
    assert "no calibration alarm until" in str(monitor.reference)
    assert monitor.watch(scored(5000, 2, intercept=-0.1))[0].status == "ok"


def test_young_rows_wait_under_negative_after_and_positives_too(saved):
    monitor = saved(reference=scored(5000, 1, days_ago(400)), id="id", time="day")
    ages = np.linspace(84, 0, 24_000)
    rows = scored(len(ages), 2, days_ago(ages))
    monitor.watch(rows.drop(columns="y"), every="week")
    results = monitor.labels(rows.loc[rows["y"] == 1, ["id"]], negative_after=60)
    assert {result.status for result in results} == {"ok"}
    counted = [each for each in results if each.verdict != WAITING]
    assert sum(each.metrics["labelled_rows"] for each in counted) == approx(
        (ages > 60).sum(), abs=2
    )
    before = monitor.recalibrate(method="intercept").before
    assert before["rows"] == approx((ages > 60).sum(), abs=2)
    assert abs(before["intercept_in_the_large"]) < 0.15


def test_under_label_delay_old_rows_count_with_their_gaps(saved):
    monitor = saved(reference=scored(5000, 1, days_ago(400)), id="id", time="day")
    old, young = (scored(4000, age, days_ago(age), intercept=0.8) for age in (40, 10))
    monitor.watch(old.drop(columns="y"), "old")
    monitor.watch(young.drop(columns="y"), "young")
    some = pd.concat([old, young]).query("p > 0.5")
    assert [each.verdict for each in monitor.labels(some)] == [WAITING] * 2
    assert not monitor.status().alarms
    assert [each.verdict for each in monitor.labels(some, label_delay=30)] == ["too low", WAITING]
    assert monitor.status().alarms
    # Any later file tells that the labels of rows that have since grown old are in.
    (matured,) = monitor.labels(scored(5, 99), label_delay=5)[-1:]
    assert (matured.batch, matured.verdict) == ("young", "too low")


def above(rows, threshold=0.4):
    return rows.assign(y=rows["y"].where(rows["p"] > threshold))


def test_naming_selective_labels_ends_the_wait(saved):
    saved()
    waiting = watch(above(scored(6000, 2, intercept=0.8)), options="--monitor saved")
    assert (waiting.status, waiting.one["verdict"]) == (0, WAITING)
    told = cli("watch --batch batch.csv --monitor saved --selective-labels")
    assert (told.status, told.one["verdict"], told.one["new"]) == (3, "too low", False)


def test_selected_rows_are_compared_with_like_rows_of_the_reference(saved):
    def bent(rows, seed):
        frame, random = scored(rows, seed), np.random.default_rng(seed + 50)
        true = logit(frame["p"]) - 0.25 * logit(frame["p"]).clip(-3, 3) ** 2
        return frame.assign(y=(random.random(rows) < expit(true)).astype(int))

    reference = bent(20_000, 1)
    monitor = saved(reference=reference, selective_labels=True)
    results = [monitor.watch(above(bent(20_000, seed), 0.7))[0] for seed in (2, 3, 4)]
    assert [result.status for result in results] == ["ok"] * 3
    like, found = reference[reference["p"] > 0.7], results[0].metrics
    assert found["reference_auroc"] == approx(roc_auc_score(like["y"], like["p"]), abs=0.02)
    assert found["reference_accuracy"] == approx(like["y"].mean(), abs=0.01)
    assert found["reference_ece"] == approx(like["p"].mean() - like["y"].mean(), abs=0.01)
    assert "like rows of the reference" in str(results[0])


def test_a_promotions_baseline_stands_for_unlabelled_rows_too(monitor, lender):
    selective, rows = calibmon.Monitor("loans", selective_labels=True), loans(8000, seed=2)
    selective.watch(rows.assign(outcome=rows["outcome"].where(lender.risk(rows) > 0.4)))
    assert selective.recalibrate().registered
    selective.promote()
    (after,) = selective.watch(loans(4000, seed=3).drop(columns="outcome"))
    assert (after.status, after.metrics["confidence_shift"]) == ("ok", approx(0, abs=0.01))


def test_wrong_scores_and_then_the_mended_file(saved):
    monitor, rows = saved(id="id"), scored(500, seed=2)
    monitor.watch(rows.assign(p=rows["p"] / 2).drop(columns="y"), "wrong one")
    monitor.watch(rows.drop(columns="y"), "mended")
    with pytest.raises(CalibmonError, match="calibmon withdraw 'wrong one'"):
        monitor.labels(rows)
    monitor.withdraw("wrong one")
    assert [(each.batch, each.metrics["labelled_rows"]) for each in monitor.labels(rows)] == [
        ("mended", 500)
    ]


@pytest.mark.parametrize(("mean", "given_rows"), [(-1, 2000), (-1, 200), (-4.5, 2000)])
def test_another_days_labels_under_the_same_ids_are_no_corrections(saved, mean, given_rows):
    monitor = saved(id="id")
    first, second = (scored(2000, seed, mean=mean).assign(id=range(2000)) for seed in (2, 3))
    monitor.watch(first, "day 1")
    with pytest.raises(CalibmonError, match="restart each day"):
        monitor.labels(second[:given_rows])
    monitor.watch(second.drop(columns="y"), "day 2")
    assert [each.batch for each in monitor.labels(second, batch="day 2")] == ["day 2"]
    assert monitor.history()["positives"].tolist() == [first["y"].sum(), second["y"].sum()]
    corrected = monitor.labels(second, batch="day 1", overwrite=True).counts["corrected"]
    assert corrected == (first["y"] != second["y"]).sum()
